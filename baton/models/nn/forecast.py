"""Drafts: between the steps that run the network, each branch's velocity is extrapolated from its last ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

FEWEST_PASSES = 8


def skipped_steps(guided: Sequence[bool], stride: int) -> frozenset[int]:
    """The steps to forecast: all but about one in `stride`. Never the first two, the last, or a branch's first."""
    steps = len(guided)
    passes = max(FEWEST_PASSES, 1 + math.ceil(steps / stride))
    if passes >= steps:
        return frozenset()
    even = {1 + round(index * (steps - 2) / (passes - 2)) for index in range(passes - 1)}
    onsets = {step for step, (before, now) in enumerate(pairwise(guided), 1) if now and not before}
    return frozenset(range(1, steps)) - even - onsets


@dataclass(frozen=True)
class Forecaster:
    """Extrapolates one job's velocities. Guidance is applied afterwards, so its scales count in these steps too."""

    skipped: frozenset[int] = frozenset()
    known: tuple[tuple[float, list[Tensor]], ...] = ()  # the last two passes: time, branches

    def with_pass(self, time: float, velocities: Sequence[Tensor]) -> "Forecaster":
        """A forecaster that also knows this pass. It clones the velocities, to let go of the other jobs' rows."""
        return Forecaster(self.skipped, (*self.known[-1:], (time, [velocity.clone() for velocity in velocities])))

    def velocities(self, time: float, branches: int) -> list[Tensor]:
        """Extrapolates each branch's velocity linearly to `time`. A branch that has run only once keeps its own."""
        (earlier, before), (later, last) = self.known
        reach = (time - earlier) / (later - earlier) if later != earlier else 1
        return [
            torch.lerp(before[branch], last[branch], reach) if branch < len(before) else last[branch]
            for branch in range(branches)
        ]
