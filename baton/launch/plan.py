"""What is known of the models before any weights are read: their families, and where each stage goes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config import Config, ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.models.hub import Source
from baton.models.registry import locate_model, open_family
from baton.stages.machine import Machine
from baton.stages.placement import Placement, place
from baton.stages.seating import seat, squeeze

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
            placed.append(replace(model, stages=place(config, model.config, model.family, machine)))
    return placed


def with_seats(models: Sequence[Planned], machine: Machine, by_force: bool = False) -> list[Planned]:
    seated = iter((squeeze if by_force else seat)([stage for model in models for stage in model.stages], machine))
    return [replace(model, stages=[next(seated) for _ in model.stages]) for model in models]
