"""Plans all the models together, before any weights are read: on one machine or, without one, in a cluster's groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from baton.config import Config, ModelConfig
from baton.errors import NoRoom, StartError
from baton.models.family import Family
from baton.models.hub.source import PACKAGED, Source
from baton.placement.assignment import assign_memory
from baton.placement.devices import Placement, place
from baton.placement.groups import assign_in_group, group_for, node_of
from baton.placement.machine import Machine
from baton.placement.shrinking import Limit, open_limits, shrink_to_fit, with_limits
from baton.stages.kinds import kinds_of
from baton.stages.runtime.spec import Origin

Say = Callable[[str], None]
"""Prints a line for the user."""


@dataclass(frozen=True)
class PlannedModel:
    config: ModelConfig
    source: Source
    family: Family  # of the checkpoint's outline
    stages: Sequence[Placement] = ()
    lowered: Mapping[Limit, int] = field(default_factory=dict)  # so that it fits

    @property
    def name(self) -> str:
        return self.config.served_name

    @property
    def origin(self) -> Origin:
        is_folder = not self.source.repository and self.source.own_folder not in PACKAGED.values()
        path = self.source.own_folder / self.source.chosen
        return Origin(str(path) if is_folder else self.config.source, self.source.commit or None)

    def describe_lowered(self) -> str:
        changes = (f"{one.key.split('.')[-1]} from {one.usual:,} to {value:,}" for one, value in self.lowered.items())
        return f"Lowered to fit: {', '.join(changes)}"


@contextmanager
def naming_failures(model: ModelConfig, say: Say | None = None) -> Iterator[None]:
    """Puts the model's name into a `StartError`. With `say`, an optional model's failure is printed, and not raised."""
    try:
        yield
    except StartError as error:
        name = model.served_name
        if not (say and model.optional):
            raise StartError(str(error) if str(error).startswith(name) else f"{name}: {error}") from None
        say(f"  {name} is left out: {error}")


def on_machine(models: Sequence[PlannedModel], config: Config, machine: Machine | None, say: Say) -> list[PlannedModel]:
    """The whole plan. Raises `NoRoom`, unless the configuration turns the check off."""
    smaller = with_lowered_limits(models, config, machine)
    try:
        planned = with_slots(smaller, config, machine)
    except NoRoom as error:
        if config.check:
            caveat = "These are estimates: `baton check` shows them, and --no-check or `check: false` tries anyway"
            raise NoRoom(f"{error}. {caveat}", quantization_that_fits(models, config, machine)) from None
        say(f"  {error}. Trying anyway.")
        planned = with_slots(smaller, config, machine, by_force=True)
    for model in planned:
        if model.lowered:
            say(f"  {model.name}: {model.describe_lowered()}")
    return planned


def on_cluster(
    models: Sequence[PlannedModel], config: Config, survey: Callable[[], Machine], say: Say
) -> list[PlannedModel]:
    """The whole plan for a cluster: in its groups, or without any, on the nodes that `survey` finds now."""
    return [
        replace(model, stages=[replace(one, spec=replace(one.spec, origin=model.origin)) for one in model.stages])
        for model in on_machine(models, config, None if config.cluster.groups else survey(), say)
    ]


def with_lowered_limits(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> list[PlannedModel]:
    """The models with budgets, and with their open limits as low as they must be to fit, or else as they can be."""

    def with_values(values: Mapping[Limit, int]) -> list[PlannedModel]:
        return [_with_budgets(model, values, config, machine) for model in models]

    limits = [limit for model in with_values({}) for stage in model.stages for limit in open_limits(stage)]
    return with_values(shrink_to_fit(limits, lambda values: _fits(with_values(values), config, machine)))


def with_slots(
    models: Sequence[PlannedModel], config: Config, machine: Machine | None, by_force: bool = False
) -> list[PlannedModel]:
    """Assigns the memory of the devices to models that have their budgets. Raises `NoRoom`."""
    stages = [stage for model in models for stage in model.stages]
    if machine:
        assigned = assign_memory(stages, machine, by_force)
    else:
        assigned = []
        for name, group in config.cluster.groups.items():
            assigned += assign_in_group([one for one in stages if one.group == name], node_of(group), by_force)
    by_name = {(one.spec.model, one.spec.stage): one for one in assigned}
    return [replace(model, stages=[by_name[model.name, one.spec.stage] for one in model.stages]) for model in models]


def quantization_that_fits(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> str | None:
    """The 8-bit type that the GPUs multiply fastest, if the models would fit in it. The user must ask for it."""
    nodes = [machine] if machine else [node_of(group) for group in config.cluster.groups.values()]
    capabilities = [gpu.capability for node in nodes for gpu in node.gpus if config.device != "cpu"]
    has_fp8 = bool(capabilities) and all(capability and capability >= (8, 9) for capability in capabilities)
    quantised = config.model_copy(update={"quantization": "fp8" if has_fp8 else "int8"})
    smaller = with_lowered_limits(models, quantised, machine)
    return quantised.quantization if _fits(smaller, quantised, machine) else None


def _with_budgets(
    model: PlannedModel, values: Mapping[Limit, int], config: Config, machine: Machine | None
) -> PlannedModel:
    """A model with its stages placed, under those of the lowered `values` that are its own."""
    lowered = {limit: value for limit, value in values.items() if limit.model == model.name}
    settings, names = with_limits(model.config, lowered), kinds_of(model.family)
    with naming_failures(settings):
        groups = {} if machine else {stage: group_for(config.cluster, model.name, stage) for stage in names}
        machines = {stage: machine or node_of(config.cluster.groups[groups[stage]]) for stage in names}
        placed = place(config, settings, model.family, machines)
    stages = [replace(one, group=groups.get(one.spec.stage)) for one in placed]
    return replace(model, config=settings, stages=stages, lowered=lowered)


def _fits(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> bool:
    try:
        with_slots(models, config, machine)
    except NoRoom:
        return False
    return True
