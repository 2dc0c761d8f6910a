"""Opens a NIXL agent, in the same way for both ends of a transfer."""

import uuid
from typing import Any

import torch

POLL_SECONDS = 0.001


def open_agent(role: str) -> Any:
    """Opens an agent without a progress thread, which would spin on a core even when idle.

    A transfer therefore advances only while both ends poll. The name is new each time, because a peer remembers
    the addresses of a name whose process has died.
    """
    from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t  # starts UCX, so not before it is needed

    config = nixl_agent_config(enable_prog_thread=False, sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
    return nixl_agent(f"{role}-{uuid.uuid4().hex}", config)


def locate(tensor: torch.Tensor) -> tuple[str, int]:
    """Where a tensor lies, in NIXL's terms: the kind of memory, and the device's number."""
    return ("VRAM", tensor.get_device()) if tensor.is_cuda else ("DRAM", 0)


def use_device_of(tensor: torch.Tensor) -> None:
    """Selects the tensor's GPU, if any: a thread that calls NIXL needs the CUDA context of the memory it moves."""
    if tensor.is_cuda:
        torch.cuda.set_device(tensor.device)
