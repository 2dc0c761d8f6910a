"""Memory for weights in huge pages, which is read faster since the CPU looks up fewer of them."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE, CACHE_LINE = 2 << 20, 64
REGION = 16 * HUGE_PAGE

_lock = threading.Lock()
_unused = memoryview(b"")  # of the newest region. A region is freed once all that was cut from it is


def in_huge_pages(size: int) -> Tensor:
    """So many bytes. Small weights share pages, which they would otherwise leave half empty."""
    global _unused
    if size > REGION // 2:
        return torch.frombuffer(_region(size + -size % HUGE_PAGE), dtype=torch.uint8, count=size)
    with _lock:
        if size > len(_unused):
            _unused = _region(REGION)
        part, _unused = _unused[:size], _unused[size + -size % CACHE_LINE :]
    return torch.frombuffer(part, dtype=torch.uint8)


def _region(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
