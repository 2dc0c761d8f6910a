"""Outlives a `baton serve` that is killed, for just long enough to end its processes and remove its files."""

import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

POLL_SECONDS = 2


@contextmanager
def janitor(*folders: str) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", __name__, *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def _watch(folders: list[str]) -> None:
    """Cleans up when the parent's death closes the pipe. Its children are listed earlier, before they are orphans."""
    own = psutil.Process()
    parent, known = psutil.Process(own.ppid()), set[psutil.Process]()
    while not select.select([sys.stdin], [], [], POLL_SECONDS if known else 0)[0]:
        with suppress(psutil.NoSuchProcess):
            known = {process for process in known if process.is_running()} | {*parent.children(recursive=True)}
    for process in list(known):
        with suppress(psutil.NoSuchProcess):
            known.update(process.children(recursive=True))
    for process in known - {own}:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(known - {own}, timeout=1)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _watch(sys.argv[1:])
