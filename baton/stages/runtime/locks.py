"""File locks by which a replica claims its GPU slot and its turn to load. The kernel frees a dead replica's locks."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from baton.folders import private_folder
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec


def named_lock(name: str) -> FileLock:
    """The lock that all of this user's processes know by this name."""
    return FileLock(private_folder() / f"{name}.lock", thread_local=False)


def claim_slot(spec: ReplicaSpec, slots: Sequence[GpuSlot]) -> tuple[GpuSlot, FileLock]:
    """The first free slot, and the lock that holds it. A replacement waits until its forerunner has gone."""
    stage = hashlib.sha256(f"{spec.model} {spec.stage}".encode()).hexdigest()[:16]
    while True:
        for index, slot in enumerate(slots):
            lock = named_lock(f"slot-{stage}-{index}")
            with suppress(Timeout):
                lock.acquire(blocking=False)
                return slot, lock
        time.sleep(0.2)


@contextmanager
def turn_to_load(spec: ReplicaSpec) -> Iterator[None]:
    """Has the replicas that share a GPU load in turn, since loading and warming up take more memory than serving."""
    with ExitStack() as locks:
        if spec.device == "cuda" and spec.gpu_share < 1:
            for gpu in sorted(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
                locks.enter_context(named_lock(f"gpu-{gpu}"))
        yield
