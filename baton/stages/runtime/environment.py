"""The environment variables that a replica sets before it imports torch, Triton and UCX, which read them then."""

import os
import re
from pathlib import Path

import psutil

from baton.folders import cache_folder
from baton.processes import ENGINE_DEVICE
from baton.stages.runtime.spec import ReplicaSpec

QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # for torch's large tensors, whose fresh memory then costs far fewer faults
ON_CPU = {
    ENGINE_DEVICE: "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    # An idle thread soon leaves its core. If two had to share one, each would wait out the other's spinning.
    "GOMP_SPINCOUNT": "3000",
    **HUGE_PAGES,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
VLLM_LIMITS = {
    "VLLM_MAX_STOP_STRINGS": "64",  # in the place of 4, which code editors and chat front ends exceed
    "VLLM_MAX_COMPLETION_PROMPTS": "2048",  # in the place of 1024: OpenAI takes so many texts to embed
}
ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")  # two names of one setting
RDMA_DEVICES, RDMA_ACCESS = Path("/sys/class/infiniband"), Path("/dev/infiniband")
TCP_SECONDS = 20  # without an acknowledgement, after which the kernel drops a connection and sends nothing more on it
UCX_SETTINGS = {
    "UCX_TCP_USER_TIMEOUT": f"{TCP_SECONDS}s",
    "UCX_TCP_TX_SEG_SIZE": "64k",  # in place of 8k, and as much as a receiver takes by default; more gains nothing
}
# An engine's workers are all on one node.
ENGINE_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def environment(spec: ReplicaSpec) -> dict[str, str]:
    """The variables for a replica's device."""
    # Inductor's own choice is in the temporary folder, which goes when the server stops.
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor"), **VLLM_LIMITS}
    common = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if spec.device == "cpu":
        return common | ON_CPU | {"OMP_NUM_THREADS": str(spec.threads)}
    for name in ALLOCATOR_SETTINGS:
        if spec.partners and name in os.environ:  # expandable segments move memory that NIXL has registered
            common[name] = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", os.environ[name])
    return common | {
        ENGINE_DEVICE: "cuda",
        "NVIDIA_TF32_OVERRIDE": "0",  # or float32 convolutions would keep 10 bits
        # That cache would keep a dead peer's whole pool mapped, and so allocated.
        "UCX_CUDA_IPC_CACHE": os.environ.get("UCX_CUDA_IPC_CACHE", "n"),
    }


def choose_network_devices(address: str) -> None:
    """Has UCX use the device with the node's address in Ray, which peers can reach, unless the operator has chosen.

    Left to itself, UCX may pick a container bridge or a management port, and its writes would never arrive.
    """
    own = [name for name, entries in psutil.net_if_addrs().items() if any(one.address == address for one in entries)]
    devices = {"UCX_NET_DEVICES": ",".join([*_rdma_ports(), own[0]])} if own else {}
    for name, value in {**ENGINE_ON_LOOPBACK, **devices, **UCX_SETTINGS}.items():
        os.environ.setdefault(name, value)


def _rdma_ports() -> list[str]:
    """The active RDMA ports that this process may use. A container may see its host's without being given one."""
    states = sorted(RDMA_DEVICES.glob("*/ports/*/state")) if RDMA_ACCESS.exists() else []
    return [f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()]
