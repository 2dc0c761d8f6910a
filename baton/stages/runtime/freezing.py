"""Tells a frozen engine or thread from one that is taking a long step. vLLM's own check sees only a dead engine."""

import math
from contextlib import suppress
from dataclasses import dataclass

import psutil

from baton.errors import Interrupted

FROZEN_SECONDS, LATE_SECONDS = 10, 5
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

    def check(self, now: Reading) -> None:
        is_resting = not (now.has_work or now.is_stopped)
        if self._advanced and now.steps != self._advanced.steps:
            self.worked_at = now.time
        if self._advanced is None or self._alive is None or is_resting or now.steps != self._advanced.steps:
            self._advanced = self._alive = now
        elif not now.is_stopped and abs(now.cpu_seconds - self._alive.cpu_seconds) > IDLE_CPU_SECONDS:
            self._alive, self.worked_at = now, now.time
        if now.time > min(self._alive.time + FROZEN_SECONDS, self._advanced.time + self._patience):
            raise Interrupted("A replica froze. Try again.")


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
