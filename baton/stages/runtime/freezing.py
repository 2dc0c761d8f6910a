"""Tells a frozen engine or thread from one that is taking a long step. vLLM's own check sees only a dead engine."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import psutil

from baton.errors import Interrupted

FROZEN_SECONDS, LATE_SECONDS = 10, 5
LONGEST_GAP = 2  # seconds between two checks. For the rest of a longer gap, the detector itself did not run
IDLE_CPU_SECONDS = 0.03  # what the timers of a waiting engine may use meanwhile


@dataclass(frozen=True)
class Reading:
    time: float
    steps: int
    has_work: bool
    is_stopped: bool  # by a signal
    cpu_seconds: float


class FreezeDetector:
    """Takes work for frozen if it neither steps nor computes for 10 s, or is in one step for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self.worked_at = -math.inf  # when it was last seen to take a step, or to compute for one
        self._patience = patience
        self._advanced: Reading | None = None  # when it last took a step, or had none to take
        self._alive: Reading | None = None  # when it last did that, or computed
        self._checked_at, self._paused_seconds = math.inf, 0.0

    def check(self, reading: Reading) -> None:
        """Raises if the work is frozen. Time in which the whole machine was paused does not count."""
        self._paused_seconds += max(0, reading.time - self._checked_at - LONGEST_GAP)
        self._checked_at = reading.time
        now = replace(reading, time=reading.time - self._paused_seconds)
        is_resting = not (now.has_work or now.is_stopped)
        if self._advanced and now.steps != self._advanced.steps:
            self.worked_at = reading.time
        if self._advanced is None or self._alive is None or is_resting or now.steps != self._advanced.steps:
            self._advanced = self._alive = now
        elif not now.is_stopped and abs(now.cpu_seconds - self._alive.cpu_seconds) > IDLE_CPU_SECONDS:
            self._alive, self.worked_at = now, reading.time
        if now.time > min(self._alive.time + FROZEN_SECONDS, self._advanced.time + self._patience):
            raise Interrupted("A replica froze. Try again.")


class StepWatch:
    """Watches the steps of one thread of this process for freezing."""

    def __init__(self, patience: float) -> None:
        self._detector, self._children = FreezeDetector(patience), Children()
        self._step: tuple[float, int] | None = None  # when it began, and its thread's clock
        self._steps = 0

    @property
    def worked_at(self) -> float:
        return self._detector.worked_at

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._step = time.monotonic(), time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            self._step, self._steps = None, self._steps + 1

    def check(self) -> None:
        """Raises if the thread is frozen in a step."""
        now, step, used = time.monotonic(), self._step, 0.0
        if step:
            began, clock = step
            used = time.clock_gettime(clock) + self._children.cpu_seconds(is_late=now > began + LATE_SECONDS)
        self._detector.check(Reading(now, self._steps, has_work=bool(step), is_stopped=False, cpu_seconds=used))


class Children:
    def __init__(self) -> None:
        self._own = psutil.Process().children(recursive=True)

    def are_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return any(process.status() == psutil.STATUS_STOPPED for process in self._own)
        return False

    def cpu_seconds(self, is_late: bool) -> float:
        """Their CPU time so far. New children are dear to find, but a late step may be waiting for a new compiler."""
        total = 0.0
        for process in psutil.Process().children(recursive=True) if is_late else self._own:
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total
