"""Carries reports on writes from an engine's processes to the actor that owns it.

vLLM's own way would make news of a finished write wait for the end of an engine step.
"""

import asyncio
import threading

import msgspec
import zmq
import zmq.asyncio

from baton.kv_transfer.messages import Arrangement, BrokenTransfer, RefusedTransfer, TransferError


class Ended(msgspec.Struct, tag=True, frozen=True):
    """One worker's part of a write is over."""

    write_id: str
    arrangement: Arrangement
    error: str | None
    is_refusal: bool = False  # then nothing was sent


class Skipped(msgspec.Struct, tag=True, frozen=True):
    """The request ended before its prefill did, so no worker will write."""

    write_id: str


class Held(msgspec.Struct, tag=True, frozen=True):
    """How many blocks the scheduler now keeps for writes."""

    blocks: int


Report = Ended | Skipped | Held


class Reporter:
    def __init__(self, address: str) -> None:
        self._socket: zmq.Socket = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.connect(address)
        self._lock = threading.Lock()

    def send(self, report: Report) -> None:
        with self._lock:
            self._socket.send(msgspec.msgpack.encode(report))


class Listener:
    """Receives the reports. Every write that reaches the engine's scheduler gets exactly one outcome here."""

    def __init__(self, address: str, workers: int) -> None:
        self.held_blocks = 0
        self._workers = workers
        self._awaited: dict[str, tuple[asyncio.Future[Arrangement], list[Ended]]] = {}
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        self._socket.bind(address)
        self._task = asyncio.create_task(self._listen())

    def expect(self, write_id: str) -> asyncio.Future[Arrangement]:
        """A future for when no worker will touch the destination again. It raises `TransferError` if rows are lost."""
        outcome: asyncio.Future[Arrangement] = asyncio.get_running_loop().create_future()
        self._awaited[write_id] = outcome, []
        outcome.add_done_callback(lambda _: self._awaited.pop(write_id))
        return outcome

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(Report)
        while True:
            report = decoder.decode(await self._socket.recv())
            if isinstance(report, Held):
                self.held_blocks = report.blocks
            elif report.write_id in self._awaited and not self._awaited[report.write_id][0].done():
                self._settle(report, *self._awaited[report.write_id])

    def _settle(self, report: Ended | Skipped, outcome: asyncio.Future[Arrangement], parts: list[Ended]) -> None:
        if isinstance(report, Skipped):
            outcome.set_exception(TransferError("the prefill did not finish"))
            return
        parts.append(report)
        if len(parts) < self._workers:
            return
        if errors := [part.error for part in parts if part.error]:
            kind = RefusedTransfer if all(part.is_refusal for part in parts) else BrokenTransfer
            outcome.set_exception(kind(errors[0]))
        else:
            outcome.set_result(report.arrangement)
