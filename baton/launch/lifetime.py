"""What a command that runs until it is told to stop does meanwhile."""

import signal
import threading
from collections.abc import Iterator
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


def tend_processes(until: threading.Event) -> Iterator[None]:
    """Reaps orphans and kills stopped replicas, yielding after each round. Only this sees a start freeze."""
    stopped: dict[Any, int] = {}
    while not until.wait(POLL_SECONDS):
        stopped = kill_stopped(WATCHED, stopped, most=FROZEN_SECONDS // POLL_SECONDS + 1)
        reap_orphans()
        yield
