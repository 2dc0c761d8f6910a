"""What a machine has to give, found without torch."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from baton.errors import StartError
from baton.placement.cards import CARDS
from baton.processes import usable_cores

GB = 1 << 30
NATIVE_BFLOAT16 = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class Gpu:
    id: str  # for CUDA_VISIBLE_DEVICES
    memory: int
    taken: int = 0  # by other programs
    capability: tuple[int, int] | None = None  # unknown of one that is described by its size, and of a MIG instance

    @property
    def has_bfloat16(self) -> bool:
        return self.capability is None or self.capability >= (8, 0)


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
        return cls(_visible_gpus(), usable_cores(), memory, bool(flags & NATIVE_BFLOAT16))

    def with_gpus(self, description: str) -> "Machine":
        """From such as "2x80", "l40s" or "1xh100,2x24". A size is in GB."""
        gpus = [gpu for part in description.split(",") for gpu in _described_gpus(part) if gpu.memory]
        return replace(self, gpus=tuple(replace(gpu, id=str(index)) for index, gpu in enumerate(gpus)))


def _described_gpus(description: str) -> list[Gpu]:
    match = re.fullmatch(r"(?:(\d{1,3})x)?(?:(\d+(?:\.\d+)?)(?:gi?b|g)?|(.+))", "".join(description.lower().split()))
    if match and match[2]:
        return [Gpu("", int(float(match[2]) * GB))] * int(match[1] or 1)
    if match and (card := CARDS.get(match[3])):
        return [Gpu("", card.mebibytes << 20, capability=card.capability)] * int(match[1] or 1)
    raise StartError(
        f"gpus {description}: expected COUNTxGB or COUNTxCARD, such as 2x80 or 1xl40s, or several with commas. "
        f"The cards are {', '.join(CARDS)}"
    )


def _visible_gpus() -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(pynvml.nvmlDeviceGetCount()))))
    except pynvml.NVMLError:
        return ()
    gpus = []
    with suppress(pynvml.NVMLError):  # as in CUDA, the list ends at its first invalid entry
        for name in map(str.strip, visible.split(",")):
            by_index = name.isdecimal()
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                gpu = Gpu(name, memory.total, memory.total - memory.free)
            except pynvml.NVMLError_NotSupported:  # it shares the host's memory
                gpu = Gpu(name, psutil.virtual_memory().total)
            with suppress(pynvml.NVMLError):  # a MIG instance does not tell
                gpu = replace(gpu, capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle))
            gpus.append(gpu)
    return tuple(gpus)
