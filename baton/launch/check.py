"""What `baton check` does: says whether models will load and fit, from their small files and headers alone."""

import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from baton.cluster.start import prepare_environment
from baton.config import Config
from baton.errors import NoRoom, StartError
from baton.placement.assignment import shared_bytes, workers_on_host
from baton.placement.devices import Placement
from baton.placement.machine import GB, Machine
from baton.placement.plan import PlannedModel, Say, check_host, find_models, quantization_that_fits, shrunk, with_seats
from baton.stages.inspection import inspect
from baton.stages.runtime.spec import USABLE

COLUMNS = ("weights", "KV", "activations", "VAE peak", "runtime", "total")
MOST_PROBLEMS = 20


def check(config: Config, machine: Machine | None, say: Say, is_here: bool = False) -> None:
    """Raises, after it has said all that it can, if the models cannot be served.

    Without `machine`, they go in the cluster's groups. With `is_here`, this host's disk and tools count too.
    """
    prepare_environment(None)
    failures, is_sure, cure = [], True, None
    with tempfile.TemporaryDirectory() as scratch:
        found = find_models(config, Path(scratch), None)
        models = shrunk(found, config, machine)
        for model in models:
            _describe(model, say)
            findings = inspect([stage.spec for stage in model.stages])
            for line in [*findings.problems[:MOST_PROBLEMS], *findings.doubts] or ["Every tensor is in place."]:
                say(f"  {line}")
            is_sure &= not findings.doubts
            if findings.problems:
                more = f" (and {len(findings.problems) - 1} more)" * (len(findings.problems) > 1)
                failures.append(
                    f"{model.name} cannot load. {findings.problems[0]}{more}. "
                    "Correct that, or fetch the checkpoint again, whole and of one revision."
                )
            say("")
        try:
            seated = with_seats(models, config, machine)
            if machine:
                _show_seats(seated, machine, say)
            else:
                _show_groups(seated, config, say)
            if is_here:
                check_host(seated)
        except NoRoom as error:
            cure = None if failures else quantization_that_fits(found, config, machine)
            failures.append(f"{error}.")
        except StartError as error:
            failures.append(f"{error}.")
    if failures:
        raise NoRoom(failures[0], cure) if cure else StartError("\n".join(failures))
    say("It fits." if is_sure else "It fits, but not everything could be checked.")


def _describe(model: PlannedModel, say: Say) -> None:
    missing = sum(model.source.missing.values())
    say(f"{model.name}: {model.family.title}" + f", with {missing / GB:.2f} GB to download" * bool(missing))
    say(f"  {'GB for each':<28}" + "".join(f"{column:>13}" for column in COLUMNS))
    for stage in model.stages:
        count = stage.replicas * stage.workers
        label = f"{stage.spec.stage}{f' x{count}' * (count > 1)} ({stage.spec.device}, {stage.spec.number_type})"
        say(f"  {label:<28}" + "".join(f"{size / GB:>13.2f}" for size in (*astuple(stage.budget), stage.budget.total)))
    if model.lowered:
        say(f"  {model.describe_lowered()}.")


def _show_groups(models: Sequence[PlannedModel], config: Config, say: Say) -> None:
    for name in config.cluster.groups:
        tenants = [
            f"{stage.spec.model} {stage.spec.stage} "
            + (
                f"{stage.workers * stage.seats[0].share:.2f} GPU"
                if stage.seats
                else f"{stage.budget.total / GB:.1f} GB"
            )
            for model in models
            for stage in model.stages
            if stage.group == name
        ]
        say(f"Group {name}, for each replica: {', '.join(tenants) or 'no stage'}")


def _show_seats(models: Sequence[PlannedModel], machine: Machine, say: Say) -> None:
    stages = [stage for model in models for stage in model.stages]
    for gpu in machine.gpus:
        seats = [(stage, seat) for stage in stages for seat in stage.seats if gpu.id in seat.gpus]
        tenants = [_tenant(stage, seat.share * USABLE * gpu.memory) for stage, seat in seats]
        tenants += _shared_weights([stage for stage, seat in seats if seat.shares_weights])
        say(f"GPU {gpu.id} ({gpu.memory / GB:.0f} GB): {', '.join(tenants) or 'free'}")
    tenants = [
        _tenant(stage, stage.replicas * stage.workers * (stage.offloaded or stage.private_bytes))
        for stage in stages
        if stage.spec.device == "cpu" or stage.offloaded
    ]
    if tenants := tenants + _shared_weights(workers_on_host(stages)):
        say(f"CPU ({machine.memory / GB:.0f} GB): {', '.join(tenants)}")


def _tenant(stage: Placement, size: float) -> str:
    return f"{stage.spec.model} {stage.spec.stage} {size / GB:.1f} GB"


def _shared_weights(stages: Sequence[Placement]) -> list[str]:
    """A line's entry for each model that shares weights on one device."""
    sizes = {
        one.spec.model: shared_bytes([its for its in stages if its.spec.model == one.spec.model]) for one in stages
    }
    return [f"{model} shared weights {size / GB:.1f} GB" for model, size in sizes.items() if size]
