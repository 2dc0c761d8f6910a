"""A `baton serve` in a process of its own, for benchmarks and tests to call as a client would."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import httpx

from baton.errors import StartError
from baton.placement.machine import Machine
from baton.processes import die_with_parent

START_SECONDS, STOP_SECONDS = 900, 60


class ServerProcess:
    """Starts `baton serve` on a free port, and collects its output in `lines`. Leaving the `with` stops it."""

    def __init__(self, *arguments: str, wrapper: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        command = [*wrapper, sys.executable, "-m", "baton", "serve", "--port", "0", *arguments]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env, preexec_fn=_detach
        )
        self.lines: list[str] = []
        self._url: str | None = None
        self._ready_or_ended = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGTERM)
        try:
            self.wait(STOP_SECONDS)
        finally:
            self.process.kill()

    @property
    def url(self) -> str:
        return self.wait_until_ready()

    def wait_until_ready(self) -> str:
        """Returns the server's URL once it is ready. Raises with its output if it ends or takes too long."""
        self._ready_or_ended.wait(START_SECONDS)
        if self._url is None:
            raise StartError("The server did not start:\n" + "".join(self.lines))
        return self._url

    def wait(self, seconds: float = START_SECONDS) -> int:
        """Waits until the server has ended and `lines` is complete, and returns the exit status."""
        status = self.process.wait(seconds)
        self._reader.join(STOP_SECONDS)
        return status

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.lines.append(line)
            if ready := re.match(r"Ready at (\S+)", line):
                self._url = ready[1]
                self._ready_or_ended.set()
        self._ready_or_ended.set()


@contextmanager
def serving(source: str, *flags: str, shares_gpu: bool = False) -> Iterator[httpx.Client]:
    """Serves one model, and yields a client of it. With `shares_gpu`, the engine leaves room for a baseline."""
    engine = {"gpu_memory_utilization": 0.3} if shares_gpu and Machine.here().gpus else {}
    models = json.dumps([{"source": source, "stages": {"ar": {"engine": engine}}}])
    with ServerProcess(*flags, env=os.environ | {"BATON_MODELS": models}) as server, client_of(server.url) as client:
        yield client


def client_of(url: str, key: str | None = None) -> httpx.Client:
    """A client with no limit on its connections, which ignores the environment's proxies."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.Client(base_url=url, headers=headers, timeout=3600, limits=limits, trust_env=False)


def _detach() -> None:
    """Gives the server a session of its own, but still has it die with this process."""
    os.setsid()
    die_with_parent()
