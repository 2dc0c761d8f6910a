"""What a command that runs until it is told to stop does meanwhile."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from baton.launch.janitor import POLL_SECONDS
from baton.processes import HOLDER_NAME, kill_stopped, reap_orphans
from baton.stages.runtime.freezing import FROZEN_SECONDS

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WATCHED = ("ray::ServeReplica", "VLLM::", HOLDER_NAME)  # how the names of the processes begin


class Stopped(KeyboardInterrupt):
    """A signal asked the command to stop."""


def stop(number: int = 0, *_: Any) -> None:
    on_stop_signals(signal.SIG_IGN)  # a second Ctrl-C must not interrupt the clean-up
    raise Stopped(number)


def on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, handler)


def on_reload_signal(reload: Callable[[], object]) -> None:
    """Has SIGHUP ask for a reload. It still stops a command whose terminal has closed, unless that runs under nohup."""
    needs_terminal = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN and _has_terminal()
    signal.signal(signal.SIGHUP, lambda number, _: stop(number) if needs_terminal and not _has_terminal() else reload())


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def tend_processes(until: threading.Event) -> Iterator[None]:
    """Reaps orphans and kills stopped replicas, yielding after each round. Only this sees a start freeze."""
    stopped: dict[Any, int] = {}
    while not until.wait(POLL_SECONDS):
        with suppress(OSError):  # as for want of a file to open; the next round may have one
            stopped = kill_stopped(WATCHED, stopped, most=FROZEN_SECONDS // POLL_SECONDS + 1)
            reap_orphans()
        yield
