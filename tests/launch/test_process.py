"""What `ServerProcess` does for its caller, with a shell in the place of the server."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.errors import StartError
from baton.launch.process import ServerProcess


def running(script):
    return ServerProcess(wrapper=("sh", "-c", script))


def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(running, "echo Ready at here; exec sleep 60").result()
    with server, pytest.raises(subprocess.TimeoutExpired):
        server.wait(0.5)


def test_output_that_is_no_text_is_read_past():
    with running(r"printf '\377\nReady at here\n'") as server:
        assert server.wait_until_ready(10) == "here"


def test_the_callers_folder_is_not_imported_from(tmp_path, monkeypatch):
    (tmp_path / "typer.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    with ServerProcess("--no-such-flag") as server, pytest.raises(StartError, match="No such option"):
        server.wait_until_ready()
