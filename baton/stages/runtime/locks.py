"""How a replica takes one of its stage's seats, and its turn to load. The kernel frees a dead replica's locks."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from baton.folders import private_folder
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec


def claim_slot(spec: ReplicaSpec, seats: Sequence[GpuSlot]) -> tuple[GpuSlot, IO[str]]:
    """The first that is free, and the lock that holds it. A replacement waits until its forerunner has gone."""
    stage = hashlib.sha256(f"{spec.model} {spec.stage}".encode()).hexdigest()[:16]
    while True:
        for index, seat in enumerate(seats):
            file = lock_file(f"seat-{stage}-{index}")
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return seat, file
            file.close()
        time.sleep(0.2)


@contextmanager
def turn_to_load(spec: ReplicaSpec) -> Iterator[None]:
    """Replicas that share a GPU load in turn, since loading and warming up take more memory than serving."""
    is_shared = spec.device == "cuda" and spec.gpu_share < 1
    with ExitStack() as locks:
        for gpu in sorted(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) if is_shared else ():
            locks.enter_context(holding(f"gpu-{gpu}"))
        yield


@contextmanager
def holding(name: str) -> Iterator[None]:
    """Waits for the lock of this name."""
    with lock_file(name) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do: a child may have inherited the file


def lock_file(name: str) -> IO[str]:
    return (private_folder() / f"{name}.lock").open("w+")
