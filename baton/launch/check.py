"""What `baton check` does: says whether models will load and fit, from their small files and headers alone."""

import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from baton.cluster.start import prepare_environment
from baton.config import Config
from baton.errors import NoRoom, StartError, first_of
from baton.launch.models import check_host, find_models
from baton.placement.assignment import USABLE, shared_bytes, workers_on
from baton.placement.devices import Placement
from baton.placement.machine import Machine
from baton.placement.plan import PlannedModel, Say, quantization_that_fits, with_lowered_limits, with_slots
from baton.stages.inspection import inspect
from baton.stages.memory import GB

COLUMNS = ("weights", "KV", "activations", "VAE peak", "runtime", "total")
MOST_PROBLEMS = 20


def check(config: Config, machine: Machine | None, say: Say, is_here: bool = False) -> None:
    """Describes the models and their plan, and then raises if they cannot be served.

    Without `machine`, they go in the cluster's groups. With `is_here`, this host's disk and tools count too.
    """
    prepare_environment(None)
    failures, is_sure, cure = [], True, None
    with tempfile.TemporaryDirectory() as scratch:
        found = find_models(config, Path(scratch), None)
        models = with_lowered_limits(found, config, machine)
        for model in models:
            _describe(model, say)
            findings = inspect([stage.spec for stage in model.stages])
            for line in [*findings.problems[:MOST_PROBLEMS], *findings.doubts] or ["Every tensor is in place."]:
                say(f"  {line}")
            is_sure &= not findings.doubts
            if findings.problems:
                advice = "Correct that, or fetch the checkpoint again, whole and of one revision."
                failures.append(f"{model.name} cannot load. {first_of(findings.problems)}. {advice}")
            say("")
        try:
            planned = with_slots(models, config, machine)
            stages = [stage for model in planned for stage in model.stages]
            if machine:
                _show_devices(stages, machine, say)
            else:
                _show_groups(stages, config, say)
            if is_here:
                check_host(planned)
        except StartError as error:
            if isinstance(error, NoRoom) and not failures:
                cure = quantization_that_fits(found, config, machine)
            failures.append(f"{error}.")
    if failures:
        raise NoRoom(failures[0], cure) if cure else StartError("\n".join(failures))
    say("It fits." if is_sure else "It fits, but not everything could be checked.")


def _describe(model: PlannedModel, say: Say) -> None:
    missing = sum(model.source.missing.values())
    download = f", with {missing / GB:.2f} GB to download" if missing else ""
    say(f"{model.name}: {model.family.title}{download}")
    say(f"  {'GB for each':<28}" + "".join(f"{column:>13}" for column in COLUMNS))
    for stage in model.stages:
        spec, count = stage.spec, stage.replicas * stage.workers
        label = f"{spec.stage} x{count}" if count > 1 else spec.stage
        label += f" ({spec.device}, {spec.number_type})"
        say(f"  {label:<28}" + "".join(f"{size / GB:>13.2f}" for size in (*astuple(stage.budget), stage.budget.total)))
    if model.lowered:
        say(f"  {model.describe_lowered()}.")


def _show_groups(stages: Sequence[Placement], config: Config, say: Say) -> None:
    def need(one: Placement) -> str:
        return f"{one.workers * one.slots[0].share:.2f} GPU" if one.slots else f"{one.budget.total / GB:.1f} GB"

    for name in config.cluster.groups:
        tenants = [f"{one.spec.model} {one.spec.stage} {need(one)}" for one in stages if one.group == name]
        say(f"Group {name}, for each replica: {', '.join(tenants) or 'no stage'}")


def _show_devices(stages: Sequence[Placement], machine: Machine, say: Say) -> None:
    for gpu in machine.gpus:
        slots = [(stage, slot) for stage in stages for slot in stage.slots if gpu.id in slot.gpus]
        tenants = [_tenant(stage, slot.share * USABLE * gpu.memory) for stage, slot in slots]
        tenants += _shared_weights([stage for stage, slot in slots if slot.shares_weights])
        say(f"GPU {gpu.id} ({gpu.memory / GB:.0f} GB): {', '.join(tenants) or 'free'}")
    on_host = [stage for stage in stages if stage.spec.device == "cpu" or stage.offloaded]
    if on_host:
        tenants = [_tenant(one, one.offloaded or one.replicas * one.workers * one.private_bytes) for one in on_host]
        say(f"CPU ({machine.memory / GB:.0f} GB): {', '.join(tenants + _shared_weights(workers_on('cpu', stages)))}")


def _tenant(stage: Placement, size: float) -> str:
    return f"{stage.spec.model} {stage.spec.stage} {size / GB:.1f} GB"


def _shared_weights(stages: Sequence[Placement]) -> list[str]:
    """An entry for each model whose stages share weights on one device."""
    models = dict.fromkeys(stage.spec.model for stage in stages)
    sizes = {model: shared_bytes([stage for stage in stages if stage.spec.model == model]) for model in models}
    return [f"{model} shared weights {size / GB:.1f} GB" for model, size in sizes.items() if size]
