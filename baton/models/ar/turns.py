"""Whose sequences an engine admits, steps and sets aside, and how much it prefills at once. Plain Python."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.fairness import MOST_OVERTAKES, Share, weights_of

Request = TypeVar("Request")

FREE_ROWS = 8  # that a CPU steps in about the time of one, since reading the weights takes longer than the arithmetic
STEP_SECONDS = 1.0
FIRST_CHUNK, LEAST_CHUNK = 256, 32  # tokens


@dataclass(eq=False)
class Unit(Generic[Request]):
    """Sequences that are of use only together: a single one, or a guided one and its guide."""

    share: Share
    arrival: float
    last_step: int  # in which it had a turn
    tokens: int = 0
    lacked_room: bool = False  # when it was last first in line
    overtakes: int = 0  # that it has suffered since
    running: list[Request] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def is_split(self) -> bool:
        return bool(self.running and self.waiting)


@dataclass(frozen=True)
class Admission(Generic[Request]):
    first: Unit[Request]  # goes to the head of the queue
    set_aside: Unit[Request] | None = None  # is preempted to make room for it
    passed: Sequence[Unit[Request]] = ()  # were before it, and have no room


class Turns(Generic[Request]):
    """The decisions for one step, from all the units that the engine has."""

    def __init__(self, units: Sequence[Unit[Request]]) -> None:
        self._running = [unit for unit in units if unit.running]
        self._waiting = [unit for unit in units if unit.waiting]
        self._weights = weights_of(unit.share for unit in units)
        self._sequences, self._tokens = Counter[Share](), Counter[Share]()
        for unit in self._running:
            self._sequences[unit.share] += len(unit.running)
            self._tokens[unit.share] += unit.tokens

    def admission(self, lacks_sequences: bool, step: int) -> Admission[Request] | None:
        """Who is first in line. vLLM admits nobody past one without room, so for a while other lanes go before it."""
        line = self._firsts_of_lanes()
        for place, unit in enumerate(line):
            giving_way = self._to_set_aside(unit, lacks_sequences) if unit.lacked_room else None
            if giving_way or not unit.lacked_room or unit.is_split or unit.overtakes >= MOST_OVERTAKES:
                return Admission(unit, giving_way, line[:place])
        return Admission(line[step % len(line)], None, line[: step % len(line)]) if line else None

    def _firsts_of_lanes(self) -> list[Unit[Request]]:
        """Each lane's oldest waiting unit: first one that has begun, and then by how little the lane runs."""

        def rank(unit: Unit[Request]) -> tuple[bool, float, float]:
            return not unit.is_split, self._sequences[unit.share] / self._weights[unit.share], unit.arrival

        firsts: dict[Share, Unit[Request]] = {}
        for unit in sorted(self._waiting, key=rank):
            firsts.setdefault(unit.share, unit)
        return list(firsts.values())

    def _to_set_aside(self, newcomer: Unit[Request], lacks_sequences: bool) -> Unit[Request] | None:
        """The unit that gives way to one without room, if its lane would then still have as much as that one's."""
        used = self._sequences if lacks_sequences else self._tokens

        def use(unit: Unit[Request], change: int) -> float:
            return (used[unit.share] + change * (unit.size if lacks_sequences else unit.tokens)) / self._weights[
                unit.share
            ]

        wanted = use(newcomer, 0 if newcomer.is_split else +1)
        able = [unit for unit in self._running if unit.share != newcomer.share and use(unit, -1) >= wanted]
        return max(able, key=lambda unit: (use(unit, 0), unit.arrival), default=None)

    def running_order(self) -> list[Unit[Request]]:
        """The running units. vLLM serves the first first, and preempts the last when its cache is full."""
        before, ranks = Counter[Share](), {}
        for unit in sorted(self._running, key=lambda unit: unit.arrival):
            ranks[unit] = unit.is_split, before[unit.share] / self._weights[unit.share]
            before[unit.share] += unit.tokens
        return sorted(ranks, key=ranks.__getitem__)

    def to_rest(self) -> list[Unit[Request]]:
        """The units that skip this step, so that a lane with few sequences does not wait for another's many."""
        if len(self._sequences) < 2:
            return []
        level = min(count / self._weights[share] for share, count in self._sequences.items())
        room = {share: max(FREE_ROWS, math.ceil(level * self._weights[share])) for share in self._sequences}
        resting = []
        for unit in sorted(self._running, key=lambda unit: unit.last_step):
            if room[unit.share] <= 0:
                resting.append(unit)
            room[unit.share] -= len(unit.running)
        return resting


class PrefillPace:
    """How many tokens this device prefills in about STEP_SECONDS, by its last prefill. That falls as contexts grow."""

    def __init__(self) -> None:
        self.tokens = FIRST_CHUNK

    def record(self, prefilled: int, seconds: float) -> None:
        """Learns from a step. One that was short by its own choice, and quick, does not show what the device can do."""
        measured = max(LEAST_CHUNK, int(prefilled * STEP_SECONDS / max(seconds, 1e-6)))
        self.tokens = (
            measured if prefilled >= self.tokens // 2 or seconds > STEP_SECONDS else max(self.tokens, measured)
        )

    def for_each(self, prompts: int) -> int:
        """The chunk for each of so many prompts that are prefilled side by side."""
        return max(LEAST_CHUNK, self.tokens // max(1, prompts))
