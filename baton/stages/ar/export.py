"""Prefills the contexts of an export, and has the connector write each to the consumer."""

import asyncio
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.v1.engine.async_llm import AsyncLLM

from baton.kv_transfer.connector import write_arguments
from baton.kv_transfer.messages import Arrangement, BrokenTransfer, Receipt, RefusedTransfer, Run, TransferError, Write
from baton.kv_transfer.reports import Listener
from baton.models.ar.inputs import engine_input
from baton.models.family import ONLY_CACHE
from baton.stages.ar.client import ExportOrder
from baton.stages.ar.prefixes import Tail, share_prefixes
from baton.telemetry.traces import add_span

REMEMBERED = 4096  # cancellations, since one may overtake its export


@dataclass
class _Export:
    order: ExportOrder
    is_cancelled: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    prefills: list[asyncio.Task[None]] = field(default_factory=list)
    outcomes: dict[str, asyncio.Future[Arrangement]] = field(default_factory=dict)  # of writes that the engine has


class Exporter:
    def __init__(self, engine: AsyncLLM, listener: Listener) -> None:
        self.counters = Counter(exports=0, sent_tokens=0, sent_bytes=0, failed_exports=0)
        self._engine, self._listener = engine, listener
        self._exports: dict[str, _Export] = {}
        self._cancelled = deque[str](maxlen=REMEMBERED)

    @property
    def held_blocks(self) -> int:
        return self._listener.held_blocks

    async def export(self, order: ExportOrder) -> Receipt:
        """Prefills and writes the prompts. The consumer relies on this not ending while a write goes on."""
        if order.id in self._exports:  # Serve sends a call again if the link broke before it was acknowledged
            await self.cancel(order.id)
            raise BrokenTransfer("the export was asked for twice")
        sharing = share_prefixes(order.prompts)
        export = self._exports[order.id] = _Export(order, is_cancelled=order.id in self._cancelled)
        try:
            for index, tail in enumerate(sharing.tails):
                export.prefills.append(asyncio.create_task(self._prefill(export, f"{order.id}-{index}", tail)))
            results = await asyncio.gather(*export.prefills, return_exceptions=True)
            prefilled = time.monotonic()
            results += await self._await_writes(export)
        finally:
            del self._exports[order.id]
            export.ended.set()
        if failures := [result for result in results if isinstance(result, BaseException)]:
            if not export.is_cancelled:
                self.counters["failed_exports"] += 1
            raise _gravest(failures)
        seconds, size = time.monotonic() - prefilled, sharing.rows * order.destination.format.bytes
        self.counters.update(exports=1, sent_tokens=sharing.rows, sent_bytes=size)
        add_span("transfer", seconds, {"tokens": sharing.rows, "bytes": size})
        runs = tuple(
            Run(tail.first_row, tail.rows, export.outcomes[f"{order.id}-{index}"].result())
            for index, tail in enumerate(sharing.tails)
        )
        ropes = tuple(prompt.rope for prompt in order.prompts)
        return Receipt(runs, sharing.contexts, ropes, order.image_shape, seconds)

    async def cancel(self, export_id: str) -> None:
        """Ends the prefills early. Returns once nothing more will be written: writes that have begun cannot stop."""
        if export_id not in self._cancelled:
            self._cancelled.append(export_id)
        if export := self._exports.get(export_id):
            export.is_cancelled = True
            await self._engine.abort(list(export.outcomes))
            await export.ended.wait()

    async def _prefill(self, export: _Export, write_id: str, tail: Tail) -> None:
        prompt = await asyncio.to_thread(engine_input, tail.prompt)
        if tail.after is not None and tail.start >= self._engine.vllm_config.cache_config.block_size:
            await export.prefills[tail.after]  # then the shared blocks are in the prefix cache
        if export.is_cancelled:
            raise TransferError("the export was cancelled")
        write = Write(write_id, tail.start, export.order.destination.part(tail.first_row, tail.rows))
        options = write_arguments(write) | {ONLY_CACHE: True}
        parameters = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=options)
        outcome = export.outcomes[write_id] = self._listener.expect(write_id)
        try:
            outputs = await self._engine.add_request(write_id, prompt, parameters)
        except Exception as error:
            outcome.cancel()  # the engine never saw the request
            if isinstance(error, ValueError | VLLMClientError):
                raise RefusedTransfer(str(error)) from error
            raise
        while not (output := await outputs.get()).finished:
            pass
        if output.kv_transfer_params is None and not export.is_cancelled:
            outcome.cancel()  # the engine refused the request before its scheduler saw it

    async def _await_writes(self, export: _Export) -> list[BaseException | None]:
        """Waits for the writes, and returns each one's error. If the engine dies, the replica ends instead."""
        if outcomes := list(export.outcomes.values()):
            await asyncio.wait(outcomes)
        return [
            TransferError("the engine refused a prompt") if one.cancelled() else one.exception() for one in outcomes
        ]


def _gravest(failures: list[BaseException]) -> TransferError:
    """One error for all of an export's. A broken write matters most, since what it had sent may still arrive."""
    for kind in (BrokenTransfer, RefusedTransfer):
        for failure in failures:
            if isinstance(failure, kind):
                return kind(str(failure))
    return TransferError(str(failures[0]) or type(failures[0]).__name__)
