"""What `baton check` does: says whether models will load and fit, from their small files and headers alone."""

import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from baton.config import Config
from baton.errors import StartError
from baton.launch.plan import Planned, Say, find_models, with_budgets, with_groups, with_seats, with_seats_in_groups
from baton.stages.cluster import prepare_environment
from baton.stages.inspection import inspect
from baton.stages.machine import GB, Machine
from baton.stages.spec import USABLE

COLUMNS = ("weights", "KV", "activations", "VAE peak", "runtime", "total")
MOST_PROBLEMS = 20


def check(config: Config, machine: Machine | None, say: Say) -> None:
    """Raises, after it has said all that it can, if the models cannot be served. Without `machine`, in the groups."""
    prepare_environment(None)
    failures, is_sure = [], True
    with tempfile.TemporaryDirectory() as scratch:
        models = find_models(config, Path(scratch), None)
        models = with_budgets(models, config, machine) if machine else with_groups(models, config)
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
        if machine:
            _show_seats(with_seats(models, machine), machine, say)
        else:
            _show_groups(with_seats_in_groups(models, config), config, say)
    except StartError as error:
        failures.append(f"{error}.")
    if failures:
        raise StartError("\n".join(failures))
    say("It fits." if is_sure else "It fits, but not everything could be checked.")


def _describe(model: Planned, say: Say) -> None:
    missing = sum(model.source.missing.values())
    say(f"{model.name}: {model.family.title}" + f", with {missing / GB:.2f} GB to download" * bool(missing))
    say(f"  {'GB for each':<28}" + "".join(f"{column:>13}" for column in COLUMNS))
    for stage in model.stages:
        count = stage.replicas * stage.workers
        label = f"{stage.spec.stage}{f' x{count}' * (count > 1)} ({stage.spec.device}, {stage.spec.dtype})"
        say(f"  {label:<28}" + "".join(f"{size / GB:>13.2f}" for size in (*astuple(stage.budget), stage.budget.total)))


def _show_groups(models: Sequence[Planned], config: Config, say: Say) -> None:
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


def _show_seats(models: Sequence[Planned], machine: Machine, say: Say) -> None:
    stages = [stage for model in models for stage in model.stages]
    for gpu in machine.gpus:
        tenants = [
            f"{stage.spec.model} {stage.spec.stage} {seat.share * USABLE * gpu.memory / GB:.1f} GB"
            for stage in stages
            for seat in stage.seats
            if gpu.id in seat.gpus
        ]
        say(f"GPU {gpu.id} ({gpu.memory / GB:.0f} GB): {', '.join(tenants) or 'free'}")
    if tenants := [
        f"{stage.spec.model} {stage.spec.stage} {stage.replicas * stage.workers * stage.budget.total / GB:.1f} GB"
        for stage in stages
        if stage.spec.device == "cpu"
    ]:
        say(f"CPU ({machine.memory / GB:.0f} GB): {', '.join(tenants)}")
