"""Divides a machine's memory among the replicas of all models, by their budgets, or says what would help."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from baton.errors import NoRoom, StartError
from baton.placement.devices import Placement
from baton.placement.machine import Machine
from baton.stages.memory import GB
from baton.stages.runtime.gpus import Gpu
from baton.stages.runtime.spec import GpuSlot
from baton.vllm_cpu import CACHED_SEQUENCES

USABLE = 0.92  # of a GPU; the rest is lost to fragments and the driver
HOST_RESERVE = GB  # for Ray and the gateway


def assign_memory(placements: Sequence[Placement], machine: Machine, by_force: bool = False) -> list[Placement]:
    """Gives each replica its GPU slot or its part of the host. Raises `NoRoom`.

    `by_force` is for a user who doubts the estimates: it plans as if every device were just large enough.
    """
    for _ in range(200 if by_force else 0):
        with suppress(NoRoom):
            return assign_memory(placements, machine)
        gpus = tuple(replace(gpu, memory=int(1.03 * gpu.memory)) for gpu in machine.gpus)
        machine = replace(machine, gpus=gpus, memory=int(1.03 * machine.memory))
    placements = _assign_host(placements, machine)
    try:
        return _assign_gpus(placements, machine, packs_tightly=False)
    except NoRoom:
        return _assign_gpus(placements, machine, packs_tightly=True)


def room_left(machine: Machine, running: Sequence[Placement]) -> Machine:
    """The machine without the memory that has been assigned to these stages."""

    def left_of(gpu: Gpu) -> Gpu:
        slots = [(one, slot) for one in running for slot in one.slots if gpu.id in slot.gpus]
        used = sum(int(slot.share * USABLE * gpu.memory) for _, slot in slots)
        used += shared_bytes([one for one, slot in slots if slot.shares_weights])
        return replace(gpu, taken=gpu.memory - GB // 2 - (_room(gpu) - used)) if used else gpu

    on_host = need_of(workers_on("cpu", running)) + sum(one.offloaded for one in running)
    return replace(machine, gpus=tuple(map(left_of, machine.gpus)), memory=machine.memory - on_host)


def shared_bytes(tenants: Sequence[Placement]) -> int:
    """The size of the weights that these workers of one device can share, with each group counted once."""
    return sum({group: size for one in tenants for group, size in one.shareable.items()}.values())


def need_of(tenants: Sequence[Placement]) -> int:
    """All the memory that these workers of one device need, if they share what they can."""
    return sum(one.private_bytes for one in tenants) + shared_bytes(tenants)


def workers_on(device: str, placements: Sequence[Placement]) -> list[Placement]:
    """Each stage that runs on this kind of device, once for each of its workers."""
    return [one for one in placements if one.spec.device == device for _ in range(one.replicas * one.workers)]


def _assign_gpus(placements: Sequence[Placement], machine: Machine, packs_tightly: bool) -> list[Placement]:
    """Spreads the replicas over the GPUs or, if it `packs_tightly`, puts each where it adds least and fills most."""
    tenants: list[list[Placement]] = [[] for _ in machine.gpus]
    chosen: dict[int, list[list[int]]] = {index: [] for index in range(len(placements))}  # each replica's GPUs
    given_whole: set[int] = set()
    on_gpus = [(index, one) for index, one in enumerate(placements) if one.spec.device == "cuda"]
    # Those that may go to few GPUs come first, and then the largest.
    on_gpus.sort(key=lambda pair: (len(_allowed(pair[1], machine)), -pair[1].workers, -pair[1].budget.total))
    for index, placement in on_gpus:
        for _ in range(placement.replicas):
            ranks = {}
            for gpu in _allowed(placement, machine):
                used = need_of(tenants[gpu])
                added, free = need_of([*tenants[gpu], placement]) - used, _room(machine.gpus[gpu]) - used
                if added <= free and gpu not in given_whole:
                    ranks[gpu] = (added, free) if packs_tightly else (-free, 0)
            if len(ranks) < placement.workers:
                raise NoRoom(_no_room(placement, workers_on("cuda", placements), machine))
            best = sorted(ranks, key=ranks.__getitem__)[: placement.workers]
            chosen[index].append(sorted(best))
            for gpu in best:
                tenants[gpu].append(placement)
            if placement.workers > 1 and not machine.is_own:  # as Ray does
                given_whole.update(best)

    def slots(index: int) -> tuple[GpuSlot, ...]:
        return tuple(_slot(placements[index], gpus, machine, tenants) for gpus in chosen[index])

    return [replace(placement, slots=slots(index)) for index, placement in enumerate(placements)]


def _slot(placement: Placement, gpus: list[int], machine: Machine, tenants: list[list[Placement]]) -> GpuSlot:
    """A replica's slot on these GPUs, given every GPU's tenants. It takes of each what the fullest can give."""
    spare = min(_spare_for(placement, machine.gpus[gpu], tenants[gpu]) for gpu in gpus)
    memory, shares = max(machine.gpus[gpu].memory for gpu in gpus), _shares_weights(placement, tenants[gpus[0]])
    own = (placement.private_bytes if shares else placement.budget.total) + spare
    is_alone = not shares and all(len(tenants[gpu]) == 1 for gpu in gpus)
    options = placement.memory.options_on_gpu(spare, memory, is_alone)
    return GpuSlot(tuple(machine.gpus[gpu].id for gpu in gpus), own / memory / USABLE, shares, options)


def _spare_for(placement: Placement, gpu: Gpu, tenants: Sequence[Placement]) -> int:
    """A worker's part of what a GPU has to spare. That goes to those that make a cache of it, or else to all."""
    takers = [tenant for tenant in tenants if tenant.memory.takes_spare] or tenants
    return (_room(gpu) - need_of(tenants)) // len(takers) if placement in takers else 0


def _shares_weights(placement: Placement, tenants: Sequence[Placement]) -> bool:
    """Whether a worker was told to share, or holds a group of weights that another worker of its device holds."""
    holders = [one for one in tenants if one.shareable.keys() & placement.shareable.keys()]
    return placement.spec.shares_weights or len(holders) > 1


def _room(gpu: Gpu) -> int:
    return max(0, min(int(USABLE * gpu.memory), gpu.memory - gpu.taken - GB // 2))


def _allowed(placement: Placement, machine: Machine) -> list[int]:
    """The indices of the GPUs that a stage may use. On a cluster its `gpus` do not count, since Ray chooses."""
    spec, count = placement.spec, len(machine.gpus)
    allowed = sorted(set(spec.section.gpus if machine.is_own and spec.section.gpus else range(count)))
    if allowed[-1] >= count:
        raise StartError(f"{spec.model}: the {spec.stage} stage names GPU {allowed[-1]}, and the last is {count - 1}")
    if len(allowed) < placement.workers:
        raise StartError(f"{spec.model}: its engine needs {placement.workers} GPUs, and may use {len(allowed)}")
    return allowed


def _assign_host(placements: Sequence[Placement], machine: Machine) -> list[Placement]:
    """Fits the stages on the CPU. They share weights only if they must or were told to: a private copy is faster."""
    room = machine.memory - HOST_RESERVE - sum(one.offloaded for one in placements)
    tenants = workers_on("cpu", placements)
    if (need := need_of(tenants)) > room:
        ways = ["a GPU"]
        if any(one.spec.dtype == "float32" for one in tenants):
            ways.append("--dtype bfloat16, which halves most of it")
        if any(one.offloaded for one in placements):
            ways.append("a lower cpu_offload_gb")
        raise NoRoom(
            f"The stages on the CPU do not fit: they need {(need + machine.memory - room) / GB:.1f} GB, and there are "
            f"{machine.memory / GB:.1f} GB. {_advice([*ways, 'fewer replicas or models'], tenants)}"
        )
    apart = [one if one.spec.shares_weights else replace(one, shareable={}) for one in tenants]
    must_share = need_of(apart) > room
    spare = room - (need if must_share else need_of(apart))
    is_full = spare < (CACHED_SEQUENCES - 1) * sum(one.budget.kv for one in tenants if one.memory.takes_spare)

    def fitted(one: Placement) -> Placement:
        shares = _shares_weights(one, tenants if must_share else ())
        options = one.memory.options_on_full_host() if is_full else {}
        spec = replace(one.spec, shares_weights=shares, memory_options=options)
        return replace(one, spec=spec, shareable=one.shareable if shares else {})

    return [fitted(one) if one.spec.device == "cpu" else one for one in placements]


def _no_room(placement: Placement, all_workers: Sequence[Placement], machine: Machine) -> str:
    """The message for a replica that no GPU has room for."""
    spec, need, together = placement.spec, placement.budget.total, need_of(all_workers)
    largest = max(_room(machine.gpus[gpu]) for gpu in _allowed(placement, machine))
    if need <= largest:
        parts = f" in {len(machine.gpus)} parts" if len(machine.gpus) > 1 else ""
        return (
            f"{spec.model}: the {spec.stage} stage does not fit beside the others. Together they need at least "
            f"{together / GB:.1f} GB, and the GPUs can give {sum(map(_room, machine.gpus)) / GB:.1f} GB{parts}. "
            + _advice(["another GPU", "fewer replicas or models"], all_workers)
        )
    enough = together if len(machine.gpus) == 1 else need
    ways = [f"a GPU of {math.ceil(enough / USABLE / GB)} GB", *placement.memory.ways_to_split]
    return (
        f"{spec.model}: the {spec.stage} stage does not fit: it needs {need / GB:.1f} GB, and a GPU can give "
        f"{largest / GB:.1f} GB. {_advice(ways, [placement])}"
    )


def _advice(ways: Sequence[str], placements: Sequence[Placement]) -> str:
    savings = dict.fromkeys(way for one in placements for way in one.memory.ways_to_save())
    return "What would help: " + "; ".join([*ways, *savings])
