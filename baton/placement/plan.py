"""What is known of the models before any weights are read: their families, and where each stage goes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton.config import Config, ModelConfig
from baton.errors import NoRoom, StartError
from baton.models.family import Family
from baton.models.hub.source import PACKAGED, Source, check_disk
from baton.models.registry import locate_model, open_family
from baton.placement.assignment import seat, squeeze
from baton.placement.devices import Placement, place
from baton.placement.groups import group_for, node_of, seat_in_group
from baton.placement.machine import Machine
from baton.placement.shrinking import Limit, open_limits, shrink_to_fit, with_limits
from baton.stages.runtime.gpu_start import check_gpu_tools
from baton.stages.runtime.spec import Origin

Say = Callable[[str], None]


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
        is_folder = not self.source.repository and self.source.folder not in PACKAGED.values()
        path = self.source.chosen or self.source.folder
        return Origin(str(path) if is_folder else self.config.source, self.source.commit or None)

    def describe_lowered(self) -> str:
        changes = (f"{limit.key} from {limit.usual:,} to {value:,}" for limit, value in self.lowered.items())
        return f"Lowered to fit: {', '.join(changes)}"


@contextmanager
def about(model: ModelConfig, say: Say | None = None) -> Iterator[None]:
    """Names the model in a failure. With `say`, that of an optional model is only told."""
    try:
        yield
    except StartError as error:
        if not (say and model.optional):
            raise StartError(
                str(error) if str(error).startswith(model.served_name) else f"{model.served_name}: {error}"
            ) from None
        say(f"  {model.served_name} is left out: {error}")


def find_models(config: Config, scratch: Path, say: Say | None) -> list[PlannedModel]:
    """`scratch` must last as long as the plans."""
    found = []
    for index, model in enumerate(config.models):
        with about(model, say):
            source = locate_model(model.source, model.revision)
            found.append(PlannedModel(model, source, open_family(source.outline(scratch / str(index)), model.options)))
    return found


def with_budgets(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> list[PlannedModel]:
    """For one machine, or without one, for the nodes of the cluster's groups."""
    placed = []
    for model in models:
        with about(model.config):
            groups, machines = {}, {}
            for stage in model.family.stages:
                if not machine:
                    groups[stage] = group_for(config.cluster, model.name, stage)
                machines[stage] = machine or node_of(config.cluster.groups[groups[stage]])
            stages = place(config, model.config, model.family, machines)
            placed.append(replace(model, stages=[replace(one, group=groups.get(one.spec.stage)) for one in stages]))
    return placed


def with_seats(
    models: Sequence[PlannedModel], config: Config, machine: Machine | None, by_force: bool = False
) -> list[PlannedModel]:
    """After `with_budgets`. Raises `NoRoom`."""
    stages = [stage for model in models for stage in model.stages]
    if machine:
        stages = (squeeze if by_force else seat)(stages, machine)
    else:
        stages = [
            one
            for name, group in config.cluster.groups.items()
            for one in seat_in_group([stage for stage in stages if stage.group == name], node_of(group), by_force)
        ]
    seated = {(one.spec.model, one.spec.stage): one for one in stages}
    return [replace(model, stages=[seated[model.name, stage] for stage in model.family.stages]) for model in models]


def shrunk(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> list[PlannedModel]:
    """With budgets, and with their open limits as low as they must be to fit, or else as low as they can be."""

    def with_values(values: Mapping[Limit, int]) -> list[PlannedModel]:
        lowered = [
            replace(
                model,
                config=with_limits(model.config, values),
                lowered={limit: value for limit, value in values.items() if limit.model == model.name},
            )
            for model in models
        ]
        return with_budgets(lowered, config, machine)

    limits = [
        limit for model in with_values({}) for one in model.stages for limit in open_limits(one.spec, model.family)
    ]
    return with_values(shrink_to_fit(limits, lambda values: _fits(with_values(values), config, machine)))


def quantization_that_fits(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> str | None:
    """One with which models that do not fit would, for the user to ask for: the one that the GPUs multiply fastest."""
    nodes = [machine] if machine else [node_of(group) for group in config.cluster.groups.values()]
    capabilities = [gpu.capability for node in nodes for gpu in node.gpus if config.device != "cpu"]
    has_fp8 = bool(capabilities) and all(capability and capability >= (8, 9) for capability in capabilities)
    quantised = config.model_copy(update={"quantization": "fp8" if has_fp8 else "int8"})
    return quantised.quantization if _fits(shrunk(models, quantised, machine), quantised, machine) else None


def _fits(models: Sequence[PlannedModel], config: Config, machine: Machine | None) -> bool:
    try:
        with_seats(models, config, machine)
    except NoRoom:
        return False
    return True


def check_host(models: Sequence[PlannedModel]) -> None:
    """Raises if this machine lacks the disk or the GPU's tools that the models need, before anything is fetched.

    An optional model finds that out for itself, and is left out.
    """
    required = [model for model in models if not model.config.optional]
    check_disk([model.source for model in required])
    if any(stage.spec.device == "cuda" for model in required for stage in model.stages):
        check_gpu_tools()


def on_machine(models: Sequence[PlannedModel], config: Config, machine: Machine | None, say: Say) -> list[PlannedModel]:
    """Seated on the machine, or without one, in the cluster's groups."""
    smaller = shrunk(models, config, machine)
    try:
        seated = with_seats(smaller, config, machine)
    except NoRoom as error:
        if config.check:
            caveat = "These are estimates: `baton check` shows them, and --no-check or `check: false` tries anyway"
            raise NoRoom(f"{error}. {caveat}", quantization_that_fits(models, config, machine)) from None
        say(f"  {error}. Trying anyway.")
        seated = with_seats(smaller, config, machine, by_force=True)
    for model in seated:
        if model.lowered:
            say(f"  {model.name}: {model.describe_lowered()}")
    return seated


def on_cluster(
    models: Sequence[PlannedModel], config: Config, survey: Callable[[], Machine], say: Say
) -> list[PlannedModel]:
    """In its groups, or without any, on the nodes that `survey` finds now."""
    return [
        replace(model, stages=[replace(one, spec=replace(one.spec, origin=model.origin)) for one in model.stages])
        for model in on_machine(models, config, None if config.cluster.groups else survey(), say)
    ]
