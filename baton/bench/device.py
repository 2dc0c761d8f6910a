"""The device and number type that a server on this machine would use."""

import torch

from baton.stages.machine import Machine


def default_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda"), torch.bfloat16
    return torch.device("cpu"), torch.bfloat16 if Machine.here().has_bfloat16 else torch.float32


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
