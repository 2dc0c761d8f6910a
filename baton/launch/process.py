"""A `baton serve` in a process of its own, for a program to call as a client would."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Self

from baton.errors import StartError
from baton.processes import die_with_parent

START_SECONDS, STOP_SECONDS = 900, 60


class ServerProcess:
    """Starts `baton serve` on a free port, and collects its output in `lines`. Leaving the `with` stops it."""

    def __init__(
        self,
        *arguments: str,
        wrapper: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], object] | None = None,
    ) -> None:
        """Given `on_line`, it passes each line to that, and keeps only those of the start."""
        command = [*wrapper, sys.executable, "-P", "-m", "baton", "serve", "--port", "0", *arguments]
        self.lines: list[str] = []
        self._on_line = on_line
        self._url: str | None = None
        self._ready_or_ended = threading.Event()
        started = Future[subprocess.Popen[str]]()
        self._reader = threading.Thread(target=self._run, args=(command, env, started), daemon=True)
        self._reader.start()
        self.process = started.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.process.send_signal(signal.SIGINT if error else signal.SIGTERM)  # which lets requests finish
        try:
            self.wait(STOP_SECONDS)
        finally:
            self.process.kill()

    @property
    def url(self) -> str:
        return self.wait_until_ready()

    @property
    def base_url(self) -> str:
        """The address for OpenAI's clients."""
        return f"{self.url}/v1"

    def wait_until_ready(self, seconds: float | None = START_SECONDS) -> str:
        """Returns the server's URL once it is ready. Raises with its output if it ends or takes too long."""
        self._ready_or_ended.wait(seconds)
        if self._url is None:
            raise StartError("The server did not start:\n" + "".join(self.lines))
        return self._url

    def wait(self, seconds: float = START_SECONDS) -> int:
        """Waits until the server has ended and `lines` is complete, and returns the exit status."""
        status = self.process.wait(seconds)
        self._reader.join(STOP_SECONDS)
        return status

    def _run(self, command: list[str], env: Mapping[str, str] | None, started: Future[subprocess.Popen[str]]) -> None:
        """Starts the server and reads it. It dies with the thread that started it, and the caller's may end early."""
        try:
            process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env, preexec_fn=_detach
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        try:
            for line in process.stdout or ():
                self._note(line)
        finally:
            self._ready_or_ended.set()

    def _note(self, line: str) -> None:
        if self._on_line:
            self._on_line(line)
        if not (self._on_line and self._url):
            self.lines.append(line)
        if ready := re.match(r"Ready at (\S+)", line):
            self._url = ready[1]
            self._ready_or_ended.set()


def _detach() -> None:
    """Gives the server a session of its own, but still has it die with this process."""
    os.setsid()
    die_with_parent()


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """The flags of `baton serve` for settings such as {"dtype": "float32", "replicas": ["ar=2"], "verbose": True}."""
    flags = []
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None and one is not False:
                flags.append(flag if one is True else f"{flag}={one}")
    return flags
