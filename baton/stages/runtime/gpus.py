"""Finds a machine's GPUs without torch, checks that a stage can start on them, and words each way that it fails."""

import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from baton.errors import StartError

LEAST_CUDA, LEAST_DRIVER = 13, 580  # of the builds of torch and vLLM that Baton installs
LEAST_CAPABILITY = (7, 5)

OLD_DRIVER = f"The NVIDIA driver is too old for CUDA {LEAST_CUDA}: install version {LEAST_DRIVER} or newer"
OLD_GPU = f"This GPU is too old for CUDA {LEAST_CUDA}: use a T4, an RTX 20 or newer, or pass --device cpu"
NO_COMPILER = "Triton needs a C compiler to build its GPU kernels: install gcc, or name a compiler in CC"
NO_HEADERS = (
    "Triton needs Python's headers to build its GPU kernels: "
    f"install python{sys.version_info.major}.{sys.version_info.minor}-dev, or your system's package of them"
)
CAUSES = {
    r"driver.* (too old|insufficient)|INSUFFICIENT_DRIVER": OLD_DRIVER,
    r"no kernel image": OLD_GPU,
    r"Failed to find C compiler": NO_COMPILER,
    r"Python\.h": NO_HEADERS,
    r"No valid attention backend": (
        "No attention back end suits this model on this GPU: try another --dtype, or put nvcc and ninja on the path"
    ),
    r"\bnvcc\b|\bninja\b|CUDA_HOME": (
        "FlashInfer needs nvcc and ninja to build its kernels: put both on the path, or leave out the engine option "
        "that chose it"
    ),
    r"Free memory on device": "Other programs hold too much of the GPU: stop them, or choose another with `gpus`",
    r"out of memory|OUT_OF_MEMORY|No available memory for the cache": (
        "The GPU ran out of memory: stop other programs on it, pass --quantization int8, or lower max_model_len "
        "and pool_tokens"
    ),
    r"could not be shared on the GPU": "This GPU's driver cannot share memory: set share_weights: false",
    r"busy or unavailable|DEVICE_UNAVAILABLE": (
        "The GPU takes only one process at a time: allow more with `nvidia-smi --compute-mode=DEFAULT`"
    ),
    r"No CUDA GPUs|no NVIDIA driver|NO_DEVICE": (
        "CUDA finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and give a container --gpus all"
    ),
}


@dataclass(frozen=True)
class Gpu:
    id: str  # for CUDA_VISIBLE_DEVICES
    memory: int
    taken: int = 0  # by other programs
    capability: tuple[int, int] | None = None  # unknown of one that is described by its size, and of a MIG instance

    @property
    def has_bfloat16(self) -> bool:
        return self.capability is None or self.capability >= (8, 0)


def visible_gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA would show this process. As in CUDA, their list ends at its first invalid entry."""
    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        all_indices = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        for name in os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(","):
            gpus.append(_read_gpu(name.strip()))
    return tuple(gpus)


def _read_gpu(name: str) -> Gpu:
    is_index = name.isdecimal()
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(name)) if is_index else pynvml.nvmlDeviceGetHandleByUUID(name)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu = Gpu(name, memory.total, memory.total - memory.free)
    except pynvml.NVMLError_NotSupported:  # it shares the host's memory
        gpu = Gpu(name, psutil.virtual_memory().total)
    with suppress(pynvml.NVMLError):  # a MIG instance does not tell
        gpu = replace(gpu, capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return gpu


def check_gpu_tools() -> None:
    """Raises if no stage could start on this machine's GPUs. It is quick, and so comes before any download."""
    gpus = visible_gpus()
    if gpus and all(gpu.capability and gpu.capability < LEAST_CAPABILITY for gpu in gpus):
        raise StartError(OLD_GPU)
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlSystemGetCudaDriverVersion_v2() < 1000 * LEAST_CUDA:
            raise StartError(OLD_DRIVER)
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise StartError(NO_COMPILER)
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise StartError(NO_HEADERS)


def explain_gpu_failure(message: str) -> str:
    """The sentence for a library's message, or the message itself if its cause is not known."""
    return next((sentence for sign, sentence in CAUSES.items() if re.search(sign, message)), message)
