"""Gives a machine's cores to whichever of its replicas have work.

A thread that is in a step holds a lock on as many bytes of one file as it can use cores. Others see that, and the
kernel lets go of it when the thread's process dies.
"""

import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import get_num_threads, set_num_threads  # vLLM's CPU worker disables the one on the module

from baton.folders import private_folder
from baton.processes import usable_cores

LOCK = struct.Struct("hhqqi4x")  # kind, whence, start, length, pid
SPACING = 1 << 16  # bytes of the file for each thread id


class Cores:
    """One thread's claim on up to `most` of the machine's cores."""

    def __init__(self, most: int, total: int | None = None) -> None:
        self._most, self._total = most, total or usable_cores()
        self._file = (private_folder() / "cores.lock").open("w+")

    @contextmanager
    def working(self) -> Iterator[int]:
        """Sets torch's thread count for a step: the cores that the others leave, and at least an equal share."""
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, threading.get_native_id() * SPACING, self._most)
        try:
            others = self._other_claims(0, 1 << 62) if self._most > 1 else []
            threads = max(1, min(self._most, max(self._total - sum(others), self._total // (1 + len(others)))))
            if threads != get_num_threads():
                set_num_threads(threads)
            yield threads
        finally:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)

    def _other_claims(self, start: int, stop: int) -> list[int]:
        if start >= stop:
            return []
        kind, _, at, cores, _ = self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, stop - start)
        if kind == fcntl.F_UNLCK:
            return []
        return [*self._other_claims(start, at), cores, *self._other_claims(at + cores, stop)]

    def _lock(self, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        return LOCK.unpack(fcntl.fcntl(self._file, command, LOCK.pack(kind, os.SEEK_SET, start, length, 0)))
