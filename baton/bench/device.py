"""The device and number type that a server on this machine would use."""

from functools import partial

import torch

from baton.bench.rows import seconds
from baton.placement.machine import Machine


def default_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda"), torch.bfloat16
    return torch.device("cpu"), torch.bfloat16 if Machine.here().has_bfloat16 else torch.float32


def best_bandwidth(device: torch.device, copies: bool) -> float:
    """Bytes a second, of reading or of copying more than any cache holds, on all cores."""
    source, target = torch.ones(2, 1 << 27, device=device)
    work, times = partial(target.copy_, source) if copies else source.sum, 20 if source.is_cuda else 1
    wait_for(device)
    return (
        times
        * source.nbytes
        / min(seconds(lambda: [work() for _ in range(times)]) + seconds(partial(wait_for, device)) for _ in range(5))
    )


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
