"""The device and number type that a server on this machine would use."""

from functools import partial

import torch

from baton.bench.rows import seconds
from baton.placement.machine import Machine

INSTRUCTION_SETS = ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16", "neon", "sve", "bf16")


def default_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda"), torch.bfloat16
    dtype = torch.bfloat16 if Machine.here().has_bfloat16 else torch.float32
    return torch.device("cpu"), dtype


def describe_device() -> str:
    """The GPU's name, or those of the CPU's instruction sets that decide the speed of products."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return " ".join(filter(torch.cpu.get_capabilities().get, INSTRUCTION_SETS))


def best_bandwidth(device: torch.device, copies: bool) -> float:
    """The best bytes a second of five tries at reading, or copying, more than any cache holds, on all cores."""
    source, target = torch.ones(2, 1 << 27, device=device)
    work = partial(target.copy_, source) if copies else source.sum
    repeats = 20 if source.is_cuda else 1

    def one_try() -> float:
        return seconds(lambda: [work() for _ in range(repeats)]) + seconds(partial(wait_for, device))

    wait_for(device)
    return repeats * source.nbytes / min(one_try() for _ in range(5))


def wait_for(device: torch.device) -> None:
    """Waits until the device has done all the work that is queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
