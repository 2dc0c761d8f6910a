"""Writes blocks of one worker's cache into other processes, from threads of its own."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.kv_transfer.agent import POLL_SECONDS, locate, open_agent, use_device_of
from baton.kv_transfer.layout import PagedCache
from baton.kv_transfer.messages import BrokenTransfer, Destination, RefusedTransfer, TransferError, Write

OnEnd = Callable[[TransferError | None], None]
"""Called once for each write, with its error if it failed. From then on, neither end's memory is touched."""

MOST_LANES, LANE_BYTES = 4, 4 << 20


class Sender:
    """Pushes blocks to their destination. It is never read from: over TCP, the death of a reader would crash it.

    Host memory is copied by the thread that asks for it, so a large write is shared among several lanes.
    """

    def __init__(self, cache: PagedCache) -> None:
        self.cache = cache
        count = 1 if cache.layers[0].is_cuda else min(MOST_LANES, len(os.sched_getaffinity(0)))
        self._lanes = [_Lane(cache) for _ in range(count)]
        self._lock = threading.Lock()

    def send(self, blocks: Sequence[int], write: Write, on_end: OnEnd) -> None:
        try:
            pieces = self.cache.pieces(blocks, write)
        except RefusedTransfer as refusal:
            return on_end(refusal)
        shares = np.array_split(pieces, min(len(self._lanes), len(pieces), 1 + pieces[:, 2].sum() // LANE_BYTES))
        errors: list[TransferError | None] = []

        def end_share(error: TransferError | None) -> None:
            with self._lock:
                errors.append(error)
                if len(errors) == len(shares):
                    on_end(next(filter(None, errors), None))

        for lane, share in zip(self._lanes, shares, strict=False):
            lane.inbox.put(_Transfer(share, write.destination, end_share))


@dataclass(eq=False)
class _Transfer:
    pieces: np.ndarray
    destination: Destination
    on_end: OnEnd
    handle: Any = None


class _Lane:
    """A thread with a NIXL agent of its own, which posts transfers and polls them until they end."""

    def __init__(self, cache: PagedCache) -> None:
        self.inbox: queue.SimpleQueue[_Transfer] = queue.SimpleQueue()
        self._cache = cache
        self._memory, self._device = locate(cache.layers[0])
        self._agent = open_agent("sender")
        self._agent.register_memory([(*region, self._device, "") for region in cache.regions()], self._memory)
        self._peers: dict[bytes, str] = {}
        self._open: list[_Transfer] = []
        threading.Thread(target=self._run, name="kv-sender", daemon=True).start()

    def _run(self) -> None:
        use_device_of(self._cache.layers[0])
        while True:
            while not self._open or not self.inbox.empty():
                self._open.append(self.inbox.get())
            for transfer in list(self._open):
                self._advance(transfer)
            if self._open:
                time.sleep(POLL_SECONDS)

    def _advance(self, transfer: _Transfer) -> None:
        try:
            state = self._agent.check_xfer_state(transfer.handle) if transfer.handle else self._post(transfer)
            if state == "PROC":
                return
            error = None if state == "DONE" else "NIXL reported an error"
        except Exception as failure:  # NIXL's errors have no common class
            error = f"{type(failure).__name__}: {failure}"
        self._open.remove(transfer)
        transfer.handle = None  # releases it
        if error:
            self._forget(transfer.destination.agent)
        transfer.on_end(BrokenTransfer(error) if error else None)

    def _post(self, transfer: _Transfer) -> str:
        destination = transfer.destination
        sources, targets, sizes = transfer.pieces.T
        if destination.agent not in self._peers:
            self._peers[destination.agent] = self._agent.add_remote_agent(destination.agent)
        local = self._describe(sources, sizes, self._memory, self._device)
        remote = self._describe(targets, sizes, destination.memory, destination.device)
        transfer.handle = self._agent.initialize_xfer("WRITE", local, remote, self._peers[destination.agent])
        return self._agent.transfer(transfer.handle)

    def _describe(self, addresses: np.ndarray, sizes: np.ndarray, memory: str, device: int) -> Any:
        table = np.stack([addresses, sizes, np.full_like(sizes, device)], 1).astype(np.uint64)
        return self._agent.get_xfer_descs(table, memory)

    def _forget(self, agent: bytes) -> None:
        """Drops a peer that no open transfer uses, so that the next write to it makes a new connection."""
        if agent in self._peers and all(other.destination.agent != agent for other in self._open):
            with suppress(Exception):  # NIXL has dropped a peer that it saw die
                self._agent.remove_remote_agent(self._peers.pop(agent))
