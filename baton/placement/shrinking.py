"""Lowers the limits that the user has left open, until the models fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from baton.config import ModelConfig
from baton.models.family import Family
from baton.stages.memory import context_of, pass_tokens_of
from baton.stages.runtime.spec import ReplicaSpec

CACHE_OPTIONS = {"max_model_len", "kv_cache_memory_bytes", "num_gpu_blocks_override"}


@dataclass(frozen=True)
class Limit:
    """A setting that trades memory for capacity."""

    model: str
    stage: str
    key: str  # in the stage's section; for an engine, in its options
    usual: int
    least: int  # what one request at the model's native size needs

    def above(self, value: int) -> int:
        """The next value to try: the smallest of the usual one's halves, quarters and so on that is larger."""
        higher = self.usual
        while higher // 2 > value:
            higher //= 2
        return higher


def open_limits(spec: ReplicaSpec, family: Family) -> list[Limit]:
    """Those of a stage that the user has not set and that can go lower, the most valuable first."""
    demand, ranges = family.demand(spec.stage), {}
    if spec.stage == "ar":
        engine = spec.config.ar.engine
        if not CACHE_OPTIONS & engine.keys():
            ranges["max_model_len"] = context_of(spec, family), demand.least_context
        if "max_num_batched_tokens" not in engine:
            ranges["max_num_batched_tokens"] = pass_tokens_of(spec, family), demand.least_pass
    elif spec.stage == "diffusion":
        config = spec.config.diffusion
        ranges = {
            "pool_tokens": (config.pool_tokens, demand.least_context),
            "step_tokens": (config.step_tokens, demand.least_pass),
            "vae_tile": (demand.vae_side, demand.vae_side // 2),  # a smaller tile saves nothing more
        }
        ranges = {key: ends for key, ends in ranges.items() if key not in config.model_fields_set}
    return [Limit(spec.model, spec.stage, key, usual, least) for key, (usual, least) in ranges.items() if least < usual]


def with_limits(model: ModelConfig, values: Mapping[Limit, int]) -> ModelConfig:
    """The configuration as if the user had set the values that are this model's."""
    own = {limit: value for limit, value in values.items() if limit.model == model.served_name}
    ar, diffusion = model.stages.ar, model.stages.diffusion
    engine = {**ar.engine, **{limit.key: value for limit, value in own.items() if limit.stage == "ar"}}
    drawing = {limit.key: value for limit, value in own.items() if limit.stage == "diffusion"}
    stages = {"ar": ar.model_copy(update={"engine": engine}), "diffusion": diffusion.model_copy(update=drawing)}
    return model.model_copy(update={"stages": model.stages.model_copy(update=stages)})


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
