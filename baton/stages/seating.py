"""Divides a machine's memory among the replicas of all models, by their budgets, or says what would help."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.errors import StartError
from baton.stages.budget import Budget
from baton.stages.machine import GB, Gpu, Machine
from baton.stages.placement import Placement
from baton.stages.spec import USABLE, Seat

Replica = tuple[int, int]  # the index of its placement, and its own among that one's replicas


class NoRoom(StartError):
    pass


def seat(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """Replicas spread over the GPUs, and pack tightly only if they do not fit otherwise."""
    _check_host([one for one in placements if one.spec.device == "cpu"], machine)
    try:
        chosen = _assign(placements, machine, lambda free: -free)
    except NoRoom:
        chosen = _assign(placements, machine, lambda free: free)

    def share(placement: Placement, gpu: int) -> float:
        """What the GPU has to spare goes to its engines, for KV."""
        tenants = [placements[index] for (index, _), gpus in chosen.items() if gpu in gpus]
        takers = [tenant for tenant in tenants if tenant.spec.stage == "ar"] or tenants
        spare = _room(machine.gpus[gpu]) - sum(tenant.budget.total for tenant in tenants)
        part = (placement.budget.total + spare / len(takers) * (placement in takers)) / machine.gpus[gpu].memory
        asked = placement.spec.config.ar.engine.get("gpu_memory_utilization") if placement.spec.stage == "ar" else None
        if len(tenants) > 1 and isinstance(asked, int | float) and asked > part:
            raise StartError(
                f"{placement.spec.model}: its engine shares a GPU, so gpu_memory_utilization can be at most "
                f"{math.floor(100 * part) / 100}. Leave it out"
            )
        return part / USABLE

    def seats(index: int, placement: Placement) -> tuple[Seat, ...]:
        each = [chosen[index, replica] for replica in range(placement.replicas) if (index, replica) in chosen]
        return tuple(
            Seat(tuple(machine.gpus[gpu].id for gpu in gpus), min(share(placement, gpu) for gpu in gpus))
            for gpus in each
        )

    return [replace(placement, seats=seats(index, placement)) for index, placement in enumerate(placements)]


def squeeze(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """For a user who doubts the estimates: shrinks them all alike until they fit."""
    while True:
        try:
            return seat(placements, machine)
        except NoRoom:
            if not any(one.budget.total for one in placements):
                raise
            placements = [replace(one, budget=Budget(int(0.97 * one.budget.total), 0, 0, 0, 0)) for one in placements]


def _assign(
    placements: Sequence[Placement], machine: Machine, preference: Callable[[int], int]
) -> dict[Replica, list[int]]:
    """Those that may go to few GPUs first, and then the largest by GPUs and by memory."""
    free, chosen = [_room(gpu) for gpu in machine.gpus], {}
    on_gpus = [(index, one) for index, one in enumerate(placements) if one.spec.device == "cuda"]
    for index, placement in sorted(
        on_gpus, key=lambda pair: (len(_allowed(pair[1], machine)), -pair[1].workers, -pair[1].budget.total)
    ):
        need = placement.budget.total
        for replica in range(placement.replicas):
            roomy = [gpu for gpu in _allowed(placement, machine) if free[gpu] >= need]
            if len(roomy) < placement.workers:
                raise NoRoom(_no_room(placement, [one for _, one in on_gpus], machine))
            chosen[index, replica] = sorted(sorted(roomy, key=lambda gpu: preference(free[gpu]))[: placement.workers])
            for gpu in chosen[index, replica]:
                free[gpu] -= need if machine.is_own or placement.workers == 1 else free[gpu] + 1  # Ray gives it whole
    return chosen


def _room(gpu: Gpu) -> int:
    return max(0, min(int(USABLE * gpu.memory), gpu.memory - gpu.taken - GB // 2))


def _allowed(placement: Placement, machine: Machine) -> list[int]:
    spec, count = placement.spec, len(machine.gpus)
    allowed = sorted(set((machine.is_own and spec.config.of(spec.stage).gpus) or range(count)))
    if allowed[-1] >= count:
        raise StartError(f"{spec.model}: the {spec.stage} stage names GPU {allowed[-1]}, and the last is {count - 1}")
    if len(allowed) < placement.workers:
        raise StartError(f"{spec.model}: its engine needs {placement.workers} GPUs, and may use {len(allowed)}")
    return allowed


def _no_room(placement: Placement, everyone: Sequence[Placement], machine: Machine) -> str:
    spec, need = placement.spec, placement.budget.total
    largest = max(_room(machine.gpus[gpu]) for gpu in _allowed(placement, machine))
    if need <= largest:
        usable = sum(map(_room, machine.gpus))
        parts = f" in {len(machine.gpus)} parts" * (len(machine.gpus) > 1)
        return (
            f"{spec.model}: the {spec.stage} stage does not fit beside the others. Together they need "
            f"{_total(everyone) / GB:.1f} GB, and the GPUs can give {usable / GB:.1f} GB{parts}. "
            f"What would help: another GPU; fewer replicas or models; {_savings(everyone)}"
        )
    split = "tensor_parallel_size in its engine options, over several GPUs; " * (spec.stage == "ar")
    return (
        f"{spec.model}: the {spec.stage} stage does not fit: it needs {need / GB:.1f} GB, and a GPU can give "
        f"{largest / GB:.1f} GB. What would help: a GPU of {need / USABLE / GB + 0.5:.0f} GB; "
        f"{split}{_savings([placement])}"
    )


def _check_host(placements: Sequence[Placement], machine: Machine) -> None:
    if (need := _total(placements)) > machine.memory:
        halve = "--dtype bfloat16, which halves most of it; " * any(one.spec.dtype == "float32" for one in placements)
        raise NoRoom(
            f"The stages on the CPU do not fit: they need {need / GB:.1f} GB, and there are "
            f"{machine.memory / GB:.1f} GB. What would help: a GPU; {halve}"
            f"fewer replicas or models; {_savings(placements)}"
        )


def _total(placements: Sequence[Placement]) -> int:
    return sum(one.replicas * one.workers * one.budget.total for one in placements)


def _savings(placements: Sequence[Placement]) -> str:
    stages = {(one.spec.stage, one.spec.device) for one in placements}
    ways = {
        ("ar", "cuda"): "quantization: fp8 or a lower max_model_len in the engine options",
        ("ar", "cpu"): "a lower max_model_len in the engine options",
        **{("diffusion", device): "a lower pool_tokens and step_tokens" for device in ("cuda", "cpu")},
        ("acoustic", "cuda"): "device: cpu for the acoustic stage",
        ("acoustic", "cpu"): "a lower pass_frames",
    }
    return "; ".join(way for stage, way in ways.items() if stage in stages)
