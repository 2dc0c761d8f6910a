"""How fast a context goes from an engine's cache to tensors, in another process, that attention can read."""

import queue
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from baton.bench.device import best_bandwidth, default_device
from baton.bench.process_proxy import ProcessProxy
from baton.bench.rows import Row, compare
from baton.kv_transfer.layout import PagedCache
from baton.kv_transfer.messages import Arrangement, Destination, Receipt, Run, TransferError, Write
from baton.kv_transfer.pages import PAGE_ROWS, pages_for
from baton.kv_transfer.pool import PagePool
from baton.kv_transfer.sender import Sender
from baton.stages.runtime.environment import UCX_SETTINGS

TOKENS, ROW_SHAPE, DTYPE = 9000, (28, 4, 256), torch.bfloat16  # as the largest of the published models has them
PAGES = range(pages_for(TOKENS))
# Without zero-copy sends, host memory goes through UCX's segments as a GPU's must.
OVER_TCP = {"UCX_TLS": "^sm,cuda_ipc,ib", "UCX_TCP_PUT_ENABLE": "n", "UCX_ZCOPY_THRESH": "inf"}


def measure_transfer(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    if "transfer" in names:
        with _link(UCX_SETTINGS) as ours:
            copying = partial(best_bandwidth, default_device()[0], copies=True)
            yield compare("transfer", "GB/s", ours, lambda: copying() / 1e9, warm=True)
    if "transfer-tcp" in names:  # against UCX's own settings
        with _link(OVER_TCP | UCX_SETTINGS) as ours, _link(OVER_TCP) as theirs:
            yield compare("transfer-tcp", "GB/s", ours, theirs, warm=True)


@contextmanager
def _link(environment: Mapping[str, str]) -> Iterator[Callable[[], float]]:
    """Yields a function that makes one transfer between two processes, and gives its GB/s."""
    with (
        ProcessProxy(environment, f"{__name__}:Producer") as producer,
        ProcessProxy(environment, f"{__name__}:Consumer") as consumer,
    ):

        def transfer() -> float:
            destination = consumer("expect")
            began, arrangement = producer("send", destination)
            ended = consumer("read", arrangement)
            return TOKENS * destination.format.bytes / (ended - began) / 1e9

        yield transfer


class Producer:
    """The `ar` stage's side: a cache full of ones, and its sender."""

    def __init__(self) -> None:
        layers, heads, width = ROW_SHAPE
        cache = torch.ones(layers, 2 * len(PAGES), PAGE_ROWS, heads, width, dtype=DTYPE, device=default_device()[0])
        self._sender = Sender(PagedCache(list(cache.transpose(2, 3)), PAGE_ROWS))

    def send(self, destination: Destination) -> tuple[float, Arrangement]:
        """Sends one context, and returns the time at which it began and the arrangement of its rows.

        The blocks are scattered, as they are in a cache that has been in use.
        """
        blocks = random.sample(range(2 * len(PAGES)), len(PAGES))
        ended = queue.SimpleQueue[TransferError | None]()
        began = time.monotonic()
        self._sender.send(blocks, Write("write", 0, destination), ended.put)
        if error := ended.get():
            raise error
        return began, self._sender.cache.arrangement


class Consumer:
    """The diffusion stage's side: a pool with room for one context."""

    def __init__(self) -> None:
        self._pool = PagePool(len(PAGES), ROW_SHAPE, DTYPE, default_device()[0])

    def expect(self) -> Destination:
        """Opens the pool for a transfer, until `read`, and returns where to write."""
        self._receiving = self._pool.receiving()
        self._receiving.__enter__()
        return self._pool.destination(PAGES).part(0, TOKENS)

    def read(self, arrangement: Arrangement) -> float:
        """Reads the context, and returns the time at which it had it. Then checks the rows, and clears them."""
        self._receiving.__exit__(None, None, None)
        receipt = Receipt((Run(0, TOKENS, arrangement),), (((0, TOKENS),),), (), (0, 0))  # one context, of one run
        [(rows,)] = self._pool.read(PAGES, receipt)
        ended = time.monotonic()
        if not rows.eq(1).all():
            raise TransferError("some rows did not arrive")
        rows.zero_()
        return ended
