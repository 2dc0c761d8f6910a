"""What a stage needs of its machine to start on a GPU, and one sentence for each way in which that fails."""

import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pynvml

from baton.errors import StartError
from baton.placement.machine import Machine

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


def check_gpu_tools() -> None:
    """Raises if no stage could start on this machine's GPUs. It is quick, and so comes before any download."""
    gpus = Machine.here().gpus
    if gpus and all(gpu.capability and gpu.capability < LEAST_CAPABILITY for gpu in gpus):
        raise StartError(OLD_GPU)
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlSystemGetCudaDriverVersion_v2() < 1000 * LEAST_CUDA:
            raise StartError(OLD_DRIVER)
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise StartError(NO_COMPILER)
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise StartError(NO_HEADERS)


def explain_gpu_failure(message: str) -> str:
    """The sentence for a library's message, or the message itself if its cause is not known."""
    return next((sentence for sign, sentence in CAUSES.items() if re.search(sign, message)), message)
