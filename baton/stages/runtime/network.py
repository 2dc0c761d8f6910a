"""Which of a node's network devices a replica uses."""

import os
from pathlib import Path

import psutil

RDMA_DEVICES, RDMA_ACCESS = Path("/sys/class/infiniband"), Path("/dev/infiniband")
TCP_SECONDS = 20  # without an acknowledgement, after which the kernel drops a connection and sends nothing more on it
UCX_SETTINGS = {
    "UCX_TCP_USER_TIMEOUT": f"{TCP_SECONDS}s",
    "UCX_TCP_TX_SEG_SIZE": "64k",  # in place of 8k, and as much as a receiver takes by default; more gains nothing
}

# An engine's workers are all on one node.
ENGINE_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def choose_devices(address: str) -> None:
    """From the node's address in Ray, which its peers are known to reach. What the operator has set stays.

    Left to itself, UCX may pick a container bridge or a management port, and its writes would never arrive.
    """
    own = [name for name, entries in psutil.net_if_addrs().items() if any(one.address == address for one in entries)]
    devices = {"UCX_NET_DEVICES": ",".join([*_rdma_ports(), own[0]])} if own else {}
    for name, value in {**ENGINE_ON_LOOPBACK, **devices, **UCX_SETTINGS}.items():
        os.environ.setdefault(name, value)


def _rdma_ports() -> list[str]:
    """A container may see its host's devices without having been given one."""
    states = sorted(RDMA_DEVICES.glob("*/ports/*/state")) if RDMA_ACCESS.exists() else []
    return [f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()]
