"""Divides a machine's memory among the replicas of all models, by their budgets, or says what would help."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from baton.errors import NoRoom, StartError
from baton.placement.devices import Placement
from baton.placement.machine import GB, Gpu, Machine
from baton.stages.runtime.spec import USABLE, GpuSlot
from baton.vllm_cpu import CACHED_SEQUENCES

Replica = tuple[int, int]  # the index of its placement, and its own among that one's replicas

CUDA_CONTEXT = 6 * GB // 10  # which a process has before vLLM begins to count
MOST_HEADROOM = 4 * GB  # that an engine which does not measure keeps free, as its activations are an estimate
HOST_RESERVE = GB  # for Ray and the gateway


def seat(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """Replicas spread over the GPUs, and pack tightly only if they do not fit otherwise."""
    placements = _on_host(placements, machine)
    try:
        chosen = _assign(placements, machine, lambda added, free: (-free,))
    except NoRoom:
        chosen = _assign(placements, machine, lambda added, free: (added, free))

    def seat_on(placement: Placement, gpus: Sequence[int]) -> GpuSlot:
        tenants = [[placements[index] for (index, _), its in chosen.items() if gpu in its] for gpu in gpus]
        return _seat(placement, [machine.gpus[gpu] for gpu in gpus], tenants)

    def seats(index: int, placement: Placement) -> tuple[GpuSlot, ...]:
        return tuple(seat_on(placement, gpus) for (owner, _), gpus in chosen.items() if owner == index)

    return [replace(placement, seats=seats(index, placement)) for index, placement in enumerate(placements)]


def squeeze(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """For a user who doubts the estimates: plans as if every device were just large enough."""
    for _ in range(200):
        with suppress(NoRoom):
            return seat(placements, machine)
        gpus = tuple(replace(gpu, memory=int(1.03 * gpu.memory)) for gpu in machine.gpus)
        machine = replace(machine, gpus=gpus, memory=int(1.03 * machine.memory))
    return seat(placements, machine)


def shared_bytes(tenants: Sequence[Placement]) -> int:
    """Of the weights of these workers of one device, if each group that can be shared is held once."""
    return sum({group: size for one in tenants for group, size in one.shareable.items()}.values())


def need_of(tenants: Sequence[Placement]) -> int:
    """Of all the memory of these workers of one device, likewise."""
    return sum(one.private_bytes for one in tenants) + shared_bytes(tenants)


def workers_on_host(placements: Sequence[Placement]) -> list[Placement]:
    """A stage on the CPU, once for each of its workers."""
    return [one for one in placements if one.spec.device == "cpu" for _ in range(one.replicas * one.workers)]


def _shares_weights(placement: Placement, tenants: Sequence[Placement]) -> bool:
    """Whether it was told to, or holds a group of weights that another worker of its device holds."""
    holders = [one for one in tenants if one.shareable.keys() & placement.shareable.keys()]
    return placement.spec.shares_weights or len(holders) > 1


def _seat(placement: Placement, gpus: Sequence[Gpu], tenants: Sequence[Sequence[Placement]]) -> GpuSlot:
    """`tenants` are those of each of the replica's GPUs. It takes of each what the fullest can give."""
    spare = min(_spare_for(placement, gpu, others) for gpu, others in zip(gpus, tenants, strict=True))
    memory, shares = max(gpu.memory for gpu in gpus), _shares_weights(placement, tenants[0])
    own = (placement.private_bytes if shares else placement.budget.total) + spare
    if placement.spec.stage != "ar":
        engine: Mapping[str, Any] = {}
    elif shares or any(len(others) > 1 for others in tenants):
        engine = _beside_others(placement, spare, memory)
    elif "gpu_memory_utilization" in placement.spec.config.ar.engine:
        engine = {}
    else:
        engine = {"gpu_memory_utilization": (own - CUDA_CONTEXT) / memory}
    return GpuSlot(tuple(gpu.id for gpu in gpus), own / memory / USABLE, shares, engine)


def _spare_for(placement: Placement, gpu: Gpu, tenants: Sequence[Placement]) -> int:
    """What a GPU has to spare goes to its engines, for KV, or else to all its tenants."""
    takers = [tenant for tenant in tenants if tenant.spec.stage == "ar"] or tenants
    return (_room(gpu) - need_of(tenants)) // len(takers) if placement in takers else 0


def _beside_others(placement: Placement, spare: int, gpu_memory: int) -> Mapping[str, Any]:
    """The options that keep an engine within its budget and `spare`, without its measuring what is left.

    It would count whatever its neighbours took meanwhile as its own, and weights that it borrows as nobody's.
    """
    options, budget = placement.spec.config.ar.engine, placement.budget
    asked_share, most_share = options.get("gpu_memory_utilization"), (budget.total + spare) / gpu_memory
    if not isinstance(asked_share, int | float):
        more_cache = spare - min(spare // 2, MOST_HEADROOM)
    elif asked_share <= most_share:
        more_cache = int(asked_share * gpu_memory) - budget.total
    else:
        raise StartError(
            f"{placement.spec.model}: its engine shares a GPU, so gpu_memory_utilization can be at most "
            f"{math.floor(100 * most_share) / 100}. Leave it out"
        )
    return fixed_cache(options.get("kv_cache_memory_bytes") or budget.kv + max(more_cache, placement.cache_overhead))


def fixed_cache(size: int) -> dict[str, Any]:
    """Engine options for a cache of this size on a GPU. vLLM then uses its share only to check that so much is free."""
    return {"kv_cache_memory_bytes": size, "gpu_memory_utilization": 0.01}


def _assign(
    placements: Sequence[Placement], machine: Machine, preference: Callable[[int, int], tuple[int, ...]]
) -> dict[Replica, list[int]]:
    """Those that may go to few GPUs first, and then the largest by GPUs and by memory.

    A replica takes the GPUs whose `preference` is least, by what it would add there and what is free there.
    """
    tenants: list[list[Placement]] = [[] for _ in machine.gpus]
    chosen: dict[Replica, list[int]] = {}
    given_whole: set[int] = set()
    on_gpus = [(index, one) for index, one in enumerate(placements) if one.spec.device == "cuda"]
    for index, placement in sorted(
        on_gpus, key=lambda pair: (len(_allowed(pair[1], machine)), -pair[1].workers, -pair[1].budget.total)
    ):
        for replica in range(placement.replicas):
            ranks = {}
            for gpu in _allowed(placement, machine):
                used = need_of(tenants[gpu])
                added, free = need_of([*tenants[gpu], placement]) - used, _room(machine.gpus[gpu]) - used
                if added <= free and gpu not in given_whole:
                    ranks[gpu] = preference(added, free)
            if len(ranks) < placement.workers:
                raise NoRoom(_no_room(placement, [one for _, one in on_gpus], machine))
            chosen[index, replica] = sorted(sorted(ranks, key=ranks.__getitem__)[: placement.workers])
            for gpu in chosen[index, replica]:
                tenants[gpu].append(placement)
            if placement.workers > 1 and not machine.is_own:  # as Ray does
                given_whole.update(chosen[index, replica])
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


def _on_host(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """Stages on the CPU share weights only if they must or were told to, since a private copy multiplies faster."""
    room = machine.memory - HOST_RESERVE - sum(one.replicas * one.workers * one.offloaded for one in placements)
    tenants = workers_on_host(placements)
    if (need := need_of(tenants)) > room:
        ways = ["a GPU"]
        if any(one.spec.dtype == "float32" for one in tenants):
            ways.append("--dtype bfloat16, which halves most of it")
        if any(one.offloaded for one in placements):
            ways.append("a lower cpu_offload_gb")
        raise NoRoom(
            f"The stages on the CPU do not fit: they need {(need + machine.memory - room) / GB:.1f} GB, and there are "
            f"{machine.memory / GB:.1f} GB. What would help: "
            + "; ".join([*ways, "fewer replicas or models", *_savings(tenants)])
        )
    apart = [one if one.spec.shares_weights else replace(one, shareable={}) for one in tenants]
    must_share = need_of(apart) > room
    spare = room - (need if must_share else need_of(apart))
    is_tight = spare < (CACHED_SEQUENCES - 1) * sum(one.budget.kv for one in tenants if one.spec.stage == "ar")

    def settled(one: Placement) -> Placement:
        shares = _shares_weights(one, tenants if must_share else ())
        is_told = is_tight and one.spec.stage == "ar" and "kv_cache_memory_bytes" not in one.spec.config.ar.engine
        engine = {"kv_cache_memory_bytes": one.budget.kv + one.cache_overhead} if is_told else {}
        spec = replace(one.spec, shares_weights=shares, engine_memory=engine)
        return replace(one, spec=spec, shareable=one.shareable if shares else {})

    return [settled(one) if one.spec.device == "cpu" else one for one in placements]


def _no_room(placement: Placement, everyone: Sequence[Placement], machine: Machine) -> str:
    spec, need = placement.spec, placement.budget.total
    largest = max(_room(machine.gpus[gpu]) for gpu in _allowed(placement, machine))
    together = need_of([one for one in everyone for _ in range(one.replicas * one.workers)])
    if need <= largest:
        usable = sum(map(_room, machine.gpus))
        parts = f" in {len(machine.gpus)} parts" if len(machine.gpus) > 1 else ""
        return (
            f"{spec.model}: the {spec.stage} stage does not fit beside the others. Together they need at least "
            f"{together / GB:.1f} GB, and the GPUs can give {usable / GB:.1f} GB{parts}. What would help: "
            + "; ".join(["another GPU", "fewer replicas or models", *_savings(everyone)])
        )
    enough = together if len(machine.gpus) == 1 else need
    split = ["tensor_parallel_size in its engine options, over several GPUs"] if spec.stage == "ar" else []
    return (
        f"{spec.model}: the {spec.stage} stage does not fit: it needs {need / GB:.1f} GB, and a GPU can give "
        f"{largest / GB:.1f} GB. What would help: "
        + "; ".join([f"a GPU of {math.ceil(enough / USABLE / GB)} GB", *split, *_savings([placement])])
    )


def _savings(placements: Sequence[Placement]) -> list[str]:
    stages = {(one.spec.stage, one.spec.device) for one in placements}
    ways = {
        **{("ar", device): "a lower max_model_len in the engine options" for device in ("cuda", "cpu")},
        **{("diffusion", device): "a lower pool_tokens" for device in ("cuda", "cpu")},
        ("acoustic", "cuda"): "device: cpu for the acoustic stage",
        ("acoustic", "cpu"): "a lower pass_frames",
    }
    return [way for stage, way in ways.items() if stage in stages]
