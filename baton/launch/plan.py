"""What is known of the models before any weights are read: their families, and where each stage goes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config import Config, ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.models.hub import PACKAGED, Source
from baton.models.registry import locate_model, open_family
from baton.stages.groups import group_for, node_of, seat_in_group
from baton.stages.machine import Machine
from baton.stages.placement import Placement, place
from baton.stages.seating import NoRoom, seat, squeeze
from baton.stages.spec import Origin

Say = Callable[[str], None]


@dataclass(frozen=True)
class Planned:
    config: ModelConfig
    source: Source
    family: Family  # of the checkpoint's outline
    stages: Sequence[Placement] = ()

    @property
    def name(self) -> str:
        return self.config.served_name

    @property
    def origin(self) -> Origin:
        is_folder = not self.source.repository and self.source.folder not in PACKAGED.values()
        return Origin(str(self.source.folder) if is_folder else self.config.source, self.source.commit or None)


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


def find_models(config: Config, scratch: Path, say: Say | None) -> list[Planned]:
    """`scratch` must last as long as the plans."""
    found = []
    for index, model in enumerate(config.models):
        with about(model, say):
            source = locate_model(model.source, model.revision)
            found.append(Planned(model, source, open_family(source.outline(scratch / str(index)), model.options)))
    return found


def with_budgets(models: Sequence[Planned], config: Config, machine: Machine) -> list[Planned]:
    placed = []
    for model in models:
        with about(model.config):
            machines = dict.fromkeys(model.family.stages, machine)
            placed.append(replace(model, stages=place(config, model.config, model.family, machines)))
    return placed


def with_seats(models: Sequence[Planned], machine: Machine, by_force: bool = False) -> list[Planned]:
    seated = iter((squeeze if by_force else seat)([stage for model in models for stage in model.stages], machine))
    return [replace(model, stages=[next(seated) for _ in model.stages]) for model in models]


def on_machine(models: Sequence[Planned], config: Config, machine: Machine, say: Say) -> list[Planned]:
    models = with_budgets(models, config, machine)
    return _seated(lambda by_force: with_seats(models, machine, by_force), config, say)


def on_cluster(models: Sequence[Planned], config: Config, survey: Callable[[], Machine], say: Say) -> list[Planned]:
    """In its groups, or without any, on the nodes that `survey` finds now."""
    if config.cluster.groups:
        placed = _seated(
            lambda by_force: with_seats_in_groups(with_groups(models, config), config, by_force), config, say
        )
    else:
        placed = on_machine(models, config, survey(), say)
    return [
        replace(model, stages=[replace(one, spec=replace(one.spec, origin=model.origin)) for one in model.stages])
        for model in placed
    ]


def _seated(attempt: Callable[[bool], list[Planned]], config: Config, say: Say) -> list[Planned]:
    try:
        return attempt(False)
    except NoRoom as error:
        if config.check:
            raise StartError(
                f"{error}. These are estimates: `baton check` shows them, and --no-check or `check: false` tries anyway"
            ) from None
        say(f"  {error}. Trying anyway.")
        return attempt(True)


def with_groups(models: Sequence[Planned], config: Config) -> list[Planned]:
    """And with the budgets for those groups' nodes."""
    placed = []
    for model in models:
        with about(model.config):
            groups = {stage: group_for(config.cluster, model.name, stage) for stage in model.family.stages}
            nodes = {stage: node_of(config.cluster.groups[name]) for stage, name in groups.items()}
            stages = place(config, model.config, model.family, nodes)
            placed.append(replace(model, stages=[replace(one, group=groups[one.spec.stage]) for one in stages]))
    return placed


def with_seats_in_groups(models: Sequence[Planned], config: Config, by_force: bool = False) -> list[Planned]:
    stages = [stage for model in models for stage in model.stages]
    seated = {
        (one.spec.model, one.spec.stage): one
        for name, group in config.cluster.groups.items()
        for one in seat_in_group([stage for stage in stages if stage.group == name], node_of(group), by_force)
    }
    return [replace(model, stages=[seated[model.name, stage] for stage in model.family.stages]) for model in models]
