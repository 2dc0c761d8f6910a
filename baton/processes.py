"""Helpers for all of Baton's processes. Above all, they see that none outlives its parent. Linux only."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ENGINE_DEVICE = "BATON_ENGINE_DEVICE"  # in the environment of the processes that Baton started, and only there
HOLDER_NAME = "baton::weights"
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36
TRIM_SECONDS = 20
GPU_PACKAGES = ("b12x", "cutlass", "flashinfer")


def usable_cores() -> int:
    """The number of cores that this process can keep busy. A container sees all its host's, but has a quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def collect_rarely() -> None:
    """Makes garbage collections rare. At Python's default, they take an eighth of the time to import vLLM."""
    gc.set_threshold(100_000)


def keep_imports() -> None:
    """Exempts all that has been imported from full garbage collections, which would stall a start or a stream."""
    gc.freeze()


def hide_gpu_packages() -> None:
    """Has some optional packages of kernels seem not installed. A CPU would import them for nothing.

    Once diffusers is imported it is too late: that has noted which are installed, and will go on to import them.
    """
    if "diffusers" in sys.modules:
        return
    for name in GPU_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def keep_returning_memory() -> None:
    """Gives freed memory back to the system, now and every so often. The C library would keep hundreds of megabytes."""

    def run() -> None:
        while True:
            ctypes.CDLL(None).malloc_trim(0)
            time.sleep(TRIM_SECONDS)

    threading.Thread(target=run, name="trim", daemon=True).start()


def set_process_name(name: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode())


def die_with_parent() -> None:
    """Has the kernel kill this process when the thread that started it ends, even if this process is frozen."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_descendants() -> None:
    """Kills this process's children and all of theirs, and waits until they are dead."""
    while living := [child for child in psutil.Process().children(recursive=True) if _kill(child)]:
        psutil.wait_procs(living, timeout=0.1)


@contextmanager
def owning_descendants() -> Iterator[None]:
    """Adopts the processes that lose their parents inside this block, and ends all that are left after it."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        kill_descendants()
        psutil.wait_procs(psutil.Process().children(), timeout=1)


def reap_orphans() -> None:
    """Reaps the adopted processes that have died, such as the engine of a killed actor."""
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            if child.status() == psutil.STATUS_ZOMBIE:
                child.wait(0)


def kill_stopped(
    prefixes: tuple[str, ...], looks: Mapping[psutil.Process, int], most: int
) -> dict[psutil.Process, int]:
    """Kills the descendants of these names that `most` calls in a row find stopped. Returns the next call's `looks`."""
    stopped = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_STOPPED and process.name().startswith(prefixes):
                stopped[process] = looks.get(process, 0) + 1
                if stopped[process] >= most:
                    process.kill()
    return stopped


def _kill(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False
