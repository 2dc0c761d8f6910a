"""The consumer's memory, which producers write into."""

import math
import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

import torch
from torch import Tensor

from baton.kv_transfer.agent import POLL_SECONDS, locate, open_agent, use_device_of
from baton.kv_transfer.layout import read_run, row_format
from baton.kv_transfer.messages import Destination, Receipt, TransferError
from baton.kv_transfer.pages import PAGE_ROWS


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An unfilled tensor. On the host it is in huge pages, as the kernel pins each page that a peer writes to."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class PagePool:
    """Pages of rows, registered with NIXL once. They are never freed, because a write cannot be called off."""

    def __init__(self, pages: int, row_shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.format = row_format(*row_shape, dtype)
        self._rows = _allocate((pages * PAGE_ROWS, *row_shape), dtype, device)
        self._agent = open_agent("pool")
        self._agent.register_memory(self._rows)
        self._description = self._agent.get_agent_metadata()
        self._expected = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._poll, name="kv-receiver", daemon=True).start()

    def destination(self, pages: range) -> Destination:
        rows = self._view(pages)
        return Destination(self._description, *locate(rows), rows.data_ptr(), len(rows), self.format)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Polls NIXL for the length of the block. Writes into the pool advance only meanwhile."""
        self._expect(1)
        try:
            yield
        finally:
            self._expect(-1)

    def read(self, pages: range, receipt: Receipt) -> list[tuple[Tensor, ...]]:
        """Returns each context as its runs, [layers, rows, heads, width]. They are valid while the pages are held."""
        rows = self._view(pages)
        overflows = any(run.first + run.rows > len(rows) for run in receipt.runs)
        if overflows or any(count > receipt.runs[index].rows for index, count in chain(*receipt.contexts)):
            raise TransferError("the receipt names rows that were not written")
        runs = [
            read_run(rows[run.first : run.first + run.rows].flatten(), self.format, run.arrangement)
            for run in receipt.runs
        ]
        return [tuple(runs[index][:, :count] for index, count in context) for context in receipt.contexts]

    def _view(self, pages: range) -> Tensor:
        return self._rows[pages.start * PAGE_ROWS : pages.stop * PAGE_ROWS]

    def _expect(self, change: int) -> None:
        with self._changed:
            self._expected += change
            self._changed.notify()

    def _poll(self) -> None:
        use_device_of(self._rows)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._expected > 0)
            self._agent.get_new_notifs()
            time.sleep(POLL_SECONDS)
