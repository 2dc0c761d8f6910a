"""What a machine has to give: this one, or one that the user describes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.errors import StartError
from baton.processes import usable_cores
from baton.stages.memory import GB
from baton.stages.runtime.gpus import Gpu, visible_gpus

NATIVE_BFLOAT16 = {"avx512_bf16", "amx_bf16", "bf16"}
GPUS_OF_ONE_TYPE = re.compile(r"(?:(?P<count>\d{1,3})x)?(?:(?P<size>\d+(?:\.\d+)?)(?:gi?b|g)?|(?P<card>.+))")


class Card(NamedTuple):
    mebibytes: int  # as its driver reports them, which can be well below the figure on the box
    capability: tuple[int, int]


CARDS = {
    "t4": Card(15360, (7, 5)),
    "a10": Card(23028, (8, 6)),
    "a10g": Card(23028, (8, 6)),
    "a40": Card(46068, (8, 6)),
    "a100": Card(81920, (8, 0)),
    "a100-40": Card(40960, (8, 0)),
    "a6000": Card(49140, (8, 6)),
    "l4": Card(23034, (8, 9)),
    "l40": Card(46068, (8, 9)),
    "l40s": Card(46068, (8, 9)),
    "h100": Card(81559, (9, 0)),
    "h200": Card(143771, (9, 0)),
    "b200": Card(183359, (10, 0)),
    "rtx3090": Card(24576, (8, 6)),
    "rtx4090": Card(24564, (8, 9)),
    "rtx5090": Card(32607, (12, 0)),
}


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    cores: int
    memory: int
    has_bfloat16: bool  # a CPU without it multiplies bfloat16 eight times slower than float32
    is_own: bool = True  # otherwise it is a running cluster, on which Ray hands out the GPUs

    @classmethod
    def here(cls) -> "Machine":
        flags, memory = set(Path("/proc/cpuinfo").read_text().split()), psutil.virtual_memory().total
        with suppress(OSError, ValueError):  # outside a container, or without a limit
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return cls(visible_gpus(), usable_cores(), memory, bool(flags & NATIVE_BFLOAT16))

    def with_gpus(self, description: str) -> "Machine":
        """This machine with other GPUs, such as "2x80", "l40s" or "1xh100,2x24". A size is in GB."""
        return self.holding([gpu for part in description.split(",") for gpu in _described_gpus(part) if gpu.memory])

    def holding(self, gpus: Sequence[Gpu]) -> "Machine":
        """This machine with these GPUs, numbered from 0 and all free."""
        return replace(self, gpus=tuple(replace(gpu, id=str(index), taken=0) for index, gpu in enumerate(gpus)))


def _described_gpus(description: str) -> list[Gpu]:
    match = GPUS_OF_ONE_TYPE.fullmatch("".join(description.lower().split()))
    if match and match["size"]:
        return [Gpu("", int(float(match["size"]) * GB))] * int(match["count"] or 1)
    if match and (card := CARDS.get(match["card"])):
        return [Gpu("", card.mebibytes << 20, capability=card.capability)] * int(match["count"] or 1)
    raise StartError(
        f"gpus {description}: expected COUNTxGB or COUNTxCARD, such as 2x80 or 1xl40s, or several with commas. "
        f"The cards are {', '.join(CARDS)}"
    )
