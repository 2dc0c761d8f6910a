"""A benchmark's result, and the way that all of them measure."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUNDS = 3


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    baseline: float
    ratio: float
    unit: str
    spread: float  # between the largest and the smallest ratio of a round


def compare(name: str, unit: str, ours: Callable[[], float], baseline: Callable[[], float], warm: bool = False) -> Row:
    """The two take turns, so that a machine which slows down slows both. With `warm`, one turn goes uncounted."""
    if warm:
        ours(), baseline()
    return summarise(name, unit, [(ours(), baseline()) for _ in range(ROUNDS)])


def summarise(name: str, unit: str, rounds: Sequence[tuple[float, float]]) -> Row:
    """The medians of each round's pair of figures."""
    our_median, their_median = (statistics.median(figures) for figures in zip(*rounds, strict=True))
    ratios = [mine / theirs for mine, theirs in rounds]
    return Row(name, our_median, their_median, our_median / their_median, unit, max(ratios) - min(ratios))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
