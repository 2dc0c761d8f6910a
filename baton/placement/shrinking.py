"""Lowers the limits that the user has left open, until the models fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.config import ModelConfig, overlay
from baton.placement.devices import Placement


@dataclass(frozen=True)
class Limit:
    """A setting that trades memory for capacity."""

    model: str
    stage: str
    key: str  # in the stage's section, with dots between the levels
    usual: int
    least: int  # what one request at the model's native size needs

    def above(self, value: int) -> int:
        """The next value to try: the smallest of the usual one's halves, quarters and so on that is larger."""
        higher = self.usual
        while higher // 2 > value:
            higher //= 2
        return higher


def open_limits(placement: Placement) -> list[Limit]:
    """A stage's limits that the user has not set and that can go lower, the most valuable first."""
    spec, ranges = placement.spec, placement.memory.open_limits()
    return [Limit(spec.model, spec.stage, key, usual, least) for key, (usual, least) in ranges.items() if least < usual]


def with_limits(model: ModelConfig, values: Mapping[Limit, int]) -> ModelConfig:
    """A model's configuration, as if the user had set these values."""
    stages = model.stages
    for limit, value in values.items():
        setting: Any = value
        for key in reversed(limit.key.split(".")):
            setting = {key: setting}
        stages = overlay(stages, {limit.stage: setting})
    return model.model_copy(update={"stages": stages})


def shrink_to_fit(limits: Sequence[Limit], fits: Callable[[Mapping[Limit, int]], bool]) -> dict[Limit, int]:
    """The limits that must be lowered, with their values. If nothing fits, all of them are at their least.

    They rise from their least by turns, so none stays lower than it must, and none takes the room of all the others.
    """
    if fits({}):
        return {}
    lowered = {limit: limit.least for limit in limits}
    rising = list(limits) if fits(lowered) else []
    while rising:
        limit = rising.pop(0)
        trial = lowered | {limit: limit.above(lowered[limit])}
        if trial[limit] == limit.usual:
            del trial[limit]
        if fits(trial):
            lowered = trial
            if limit in lowered:
                rising.append(limit)
    return lowered
