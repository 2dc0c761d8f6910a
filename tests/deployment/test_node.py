"""`baton node`, as the split compose file runs it, and under `serve run`."""

import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from baton.models.registry import locate_model
from tests.deployment.pods import Node
from tests.deployment.tools import compose
from tests.support.servers import PIPER, Server, write_config

pytestmark = pytest.mark.slow


def wait_for(words, *nodes):
    deadline = time.monotonic() + 300
    while words not in nodes[0].output:
        for node in nodes:
            assert node.process.poll() is None, node.output
            assert time.monotonic() < deadline, node.output
        time.sleep(0.5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "either --head or --address"),
        ("--head --address head:6379", "either --head or --address"),
        ("--head --ip 127.0.0.1 --group Big", "--group Big: a name has lower-case"),
    ],
)
def test_a_wrong_flag_is_named(flags, cause):
    done = subprocess.run([sys.executable, "-m", "baton", "node", *flags.split()], capture_output=True, text=True)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_head_serves_with_a_worker_that_came_before_it(tmp_path):
    services = compose("compose.split.yaml")["services"]
    config = write_config(tmp_path, name="speech", source=str(locate_model(PIPER).download().folder))
    with ExitStack() as stack:
        head = Node(stack, tmp_path, "head")
        second = Node(stack, tmp_path, "second", head, 2)
        stack.enter_context(head.visited())
        for node in (second, head):
            service = services[node.name]
            words = [word.replace("head:", f"{head.ip}:") for word in service["command"]]
            command = ["baton", *(config if word == "/etc/baton/baton.yaml" else word for word in words)]
            node.start(
                command, BATON_HOST="0.0.0.0", **{key: one for key, one in service["environment"].items() if one}
            )
        wait_for("Ready at", head, second)
        server = Server(SimpleNamespace(url=f"http://{head.ip}:8000"))
        assert server.client.audio.speech.create(model="speech", voice="alloy", input="Hi.").content
        assert [row["node"] for row in server.replicas()] == [second.ip]
        assert head.sent_outside() == second.sent_outside() == set()
        next(one for one in head.main.children() if one.name() == "gcs_server").send_signal(signal.SIGKILL)
        assert head.process.wait(60) == 1
        assert "Error: Ray's gcs_server has stopped" in head.output


def test_serve_run_starts_no_cluster_of_its_own_and_serves_on_the_one_of_its_node(tmp_path):
    config = write_config(tmp_path, name="speech", source=str(locate_model(PIPER).download().folder))
    serve_run = f"serve run baton.app:build config={config}"
    script = f"{serve_run}; baton node --head | {{ read started && {serve_run}; }}"
    with ExitStack() as stack:
        head = Node(stack, tmp_path, "head")
        stack.enter_context(head.visited())
        head.start(["sh", "-c", script], RAY_AUTH_TOKEN="token", RAY_SERVE_DEFAULT_HTTP_HOST="0.0.0.0")
        wait_for("is ready at", head)
        assert "Cannot join the Ray cluster at auto" in head.output
        wait_for("BATON_API_KEY=", head)
        url, key = f"http://{head.ip}:8000", re.findall(r"BATON_API_KEY=([\w-]+)", head.output)[0]
        assert Server(SimpleNamespace(url=url)).http.get("/v1/models").status_code == 401
        server = Server(SimpleNamespace(url=url), key)
        server.wait_until(lambda: server.http.get("/health").is_success)
        assert server.client.audio.speech.create(model="speech", voice="alloy", input="Hi.").content
        assert head.sent_outside() == set()
