"""Builds and calls the C files of this folder."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from baton.folders import cache_folder

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
FLAGS = ["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
if platform.machine() == "x86_64":
    FLAGS.append("-mprefer-vector-width=512")
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))

Argument = Tensor | np.ndarray | int | float | None

recorder = ContextVar[Callable[[Any, tuple[Argument, ...]], None] | None]("recorder", default=None)
"""Is told of each call: its function in C, and its arguments as they were given."""


@cache
def library() -> ctypes.CDLL | None:
    """The compiled kernels, or None if they cannot be built. They are kept for each compiler and kind of CPU."""
    compiler, sources = os.environ.get("CC", "gcc"), sorted(FOLDER.glob("*.[ch]"))
    identity = (compiler, FLAGS, torch.cpu.get_capabilities(), [source.read_bytes() for source in sources])
    file = cache_folder() / "kernels" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.so"
    try:
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                units, partial = [source for source in sources if source.suffix == ".c"], file.with_suffix(".partial")
                command: list[str | Path] = [compiler, *FLAGS, "-shared", "-fPIC", "-o", partial, *units, "-lm"]
                subprocess.run(command, check=True, capture_output=True)
                partial.rename(file)
        return ctypes.CDLL(str(file))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("The CPU's kernels could not be built, so torch's slower ones run: %s", error)
        return None


def can_run(tensor: Tensor) -> bool:
    """Whether there are kernels for such a tensor. A compiler or autograd could not see into them."""
    is_plain = type(tensor) is Tensor and not torch.compiler.is_compiling() and not tensor.requires_grad
    return is_plain and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) and library() is not None


def prefers_native(tensor: Tensor) -> bool:
    """Whether our products and attention are the faster for such a tensor. Only torch's on AMX beat them."""
    return can_run(tensor) and not (tensor.dtype == torch.bfloat16 and HAS_AMX)


def call(name: str, *arguments: Argument) -> None:
    function = getattr(library(), name)
    function(*map(for_c, arguments))
    if record := recorder.get():
        record(function, arguments)


def for_c(argument: Argument) -> ctypes.c_int64 | ctypes.c_double:
    """An argument as a kernel takes it: an array as its address, None as a null pointer, and numbers in 64 bits."""
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, np.ndarray):
        return ctypes.c_int64(argument.ctypes.data)
    return ctypes.c_int64(argument.data_ptr() if isinstance(argument, Tensor) else argument or 0)
