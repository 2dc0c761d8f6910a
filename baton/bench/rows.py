"""A benchmark's result, and the way that all of them measure."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUNDS = 3


@dataclass(frozen=True)
class Row:
    """One benchmark's result: Baton's figure, the baseline's, and the first over the second."""

    name: str
    ours: float
    baseline: float
    ratio: float
    unit: str
    spread: float  # between the largest and the smallest ratio of a round


def compare(name: str, unit: str, ours: Callable[[], float], baseline: Callable[[], float], warm: bool = False) -> Row:
    """Measures both sides for ROUNDS rounds. With `warm`, one more round goes first and is not counted.

    The two take turns, so that a machine which slows down slows both.
    """
    if warm:
        ours()
        baseline()
    return summarise(name, unit, [(ours(), baseline()) for _ in range(ROUNDS)])


def summarise(name: str, unit: str, rounds: Sequence[tuple[float, float]]) -> Row:
    """Makes a row of the medians over the rounds, each of which is our figure and the baseline's."""
    our_median, their_median = (statistics.median(figures) for figures in zip(*rounds, strict=True))
    ratios = [mine / theirs for mine, theirs in rounds]
    return Row(name, our_median, their_median, our_median / their_median, unit, max(ratios) - min(ratios))


def seconds(work: Callable[[], object]) -> float:
    """How long `work` takes."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
