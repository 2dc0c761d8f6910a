"""One replica of the diffusion stage: a request waits, gets pages, has them filled, is drawn, and gives them back."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name

import numpy as np
import torch

from baton.errors import ApiError, BadRequest, Interrupted, StartError
from baton.kernels.attention import use_flash_3
from baton.kv_transfer.messages import BrokenTransfer, Receipt, RefusedTransfer, TransferError
from baton.kv_transfer.pages import PAGE_ROWS, PageTable, pages_for
from baton.kv_transfer.pool import PagePool
from baton.models.family import Family
from baton.models.nn.network import tune
from baton.models.nn.vae import VaeDecoder
from baton.models.painter import Canvas, Context, Painter
from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.rpc.deployment import ReplicaLost
from baton.rpc.messages import Load
from baton.stages.ar.client import ArClient, ExportOrder
from baton.stages.ar.prefixes import share_prefixes
from baton.stages.diffusion.adapters import merge_into_tensors
from baton.stages.diffusion.client import DrawOrder, Picture
from baton.stages.diffusion.config import DiffusionConfig
from baton.stages.diffusion.runner import Job, Runner
from baton.stages.diffusion.scheduler import Admission, Ticket
from baton.stages.diffusion.warm_up import warm_up
from baton.stages.runtime.environment import TCP_SECONDS
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.stages.runtime.weights.borrowing import load_network
from baton.telemetry.traces import current_trace, start_detached

logger = logging.getLogger(__name__)

DRAIN_SECONDS = TCP_SECONDS + 1  # for what was sent to land or be dropped; Ray kills an actor declared dead within 5

Emit = Callable[[Picture], object]


@dataclass(frozen=True)
class _Export:
    id: str
    began: float
    answer: asyncio.Task[Receipt]
    sent_to: list[str]  # actors; the answer is the last one's

    def is_settled(self) -> bool:
        """Whether it is sure that nothing more will be written."""
        return self.answer.done() and not self.answer.exception() and len(self.sent_to) <= 1


class DiffusionStage(Stage):
    def __init__(self, spec: ReplicaSpec, ar: ArClient) -> None:
        config: DiffusionConfig = spec.section
        family = spec.open_family()
        device, dtype = torch.device(spec.device), getattr(torch, spec.dtype)
        self._ar = ar
        if config.flash_attention == 3:
            _choose_flash_3(device, dtype)
        compiles = spec.device == "cuda" if config.compile is None else config.compile
        self._painter = _load_painter(spec, family)
        tune(self._painter, compiles, spec.shares_weights)
        for module in self._painter.modules():
            if isinstance(module, VaeDecoder):
                module.tile = config.vae_tile
        self._admission = Admission(PageTable(pages_for(config.pool_tokens)), config.max_jobs)
        self._pool = PagePool(self._admission.pages.capacity, self._painter.row_shape, dtype, device)
        warm_up(self._painter, family, device, dtype)
        self._runner = Runner(self._painter, device, config.step_tokens, spec.patience, shares_cores=not compiles)
        self._counters = Counter(export_calls=0)

    async def draw(self, order: DrawOrder) -> AsyncGenerator[Picture, None]:
        """Yields an order's pictures. The work is detached: once cancelled, it still waits for producer and device."""
        pictures: asyncio.Queue[Picture | None] = asyncio.Queue()
        task = start_detached(self._serve(order, pictures.put_nowait))
        task.add_done_callback(lambda _: pictures.put_nowait(None))
        try:
            while picture := await pictures.get():
                yield picture
            task.result()
        finally:
            task.cancel()

    def load(self) -> Load:
        counters = {**self._runner.counters, **self._counters}
        return Load(self._admission.running, self._admission.queued, self._admission.pages.held, counters)

    def worked_at(self) -> float:
        return self._runner.worked_at

    async def check_health(self) -> None:
        self._runner.check()

    async def _serve(self, order: DrawOrder, emit: Emit) -> None:
        """Waits for pages, has the `ar` stage fill them, paints, and gives them back."""
        prompts = tuple(dict.fromkeys(prompt for contexts in order.contexts for prompt in contexts))
        rows, admitted = self._count_rows(prompts), asyncio.Event()
        ticket = Ticket(len(order.seeds), pages_for(rows), admitted.set, current_trace().share)
        export: _Export | None = None
        self._admission.enter(ticket)
        came = time.monotonic()
        try:
            async with self._ar.deployment.in_reach():
                await admitted.wait()
                assert ticket.pages is not None
                wanted = ExportOrder(uuid.uuid4().hex, prompts, order.size, self._pool.destination(ticket.pages))
                export = self._start_export(wanted, order.key)
                receipt = await asyncio.shield(export.answer)
            contexts = map(Context, self._pool.read(ticket.pages, receipt), receipt.ropes)
            prefill = time.monotonic() - export.began - receipt.seconds
            sent_bytes = rows * self._pool.format.bytes
            before = {"queue": export.began - came, "prefill": prefill, "transfer": receipt.seconds}

            def emit_timed(picture: Picture) -> None:
                emit(replace(picture, seconds={**before, **picture.seconds}, transfer_bytes=sent_bytes))

            await self._paint(order, dict(zip(prompts, contexts, strict=True)), Size(*receipt.image_shape), emit_timed)
        except RefusedTransfer as error:
            message = f"The ar stage cannot hand this context to the diffusion stage: {error}"
            raise ApiError(message, code="transfer_refused") from error
        except TransferError as error:
            logger.error("An export failed: %s", error)
            message = "The context did not reach the diffusion stage. Try again."
            raise Interrupted(message, code="transfer_failed") from error
        finally:
            self._admission.leave(ticket)
            if export and not export.is_settled():
                start_detached(self._free_later(ticket, export))
            else:
                self._admission.free(ticket)

    def _count_rows(self, prompts: tuple[Prompt, ...]) -> int:
        rows, room = share_prefixes(prompts).rows, self._admission.pages.capacity * PAGE_ROWS
        if rows > room:
            raise BadRequest(
                f"The contexts need {rows:,} tokens and the diffusion stage holds {room:,}; send less, "
                "or raise its pool_tokens",
                code="context_length_exceeded",
            )
        return rows

    def _start_export(self, order: ExportOrder, key: str) -> _Export:
        sent_to: list[str] = []

        async def call() -> Receipt:
            with self._pool.receiving():
                receipt = await self._ar.export(order, key, sent_to)
            self._counters["export_calls"] += len(sent_to)
            return receipt

        return _Export(order.id, time.monotonic(), asyncio.create_task(call()), sent_to)

    async def _free_later(self, ticket: Ticket, export: _Export) -> None:
        """Frees the pages, once each producer that may have had the order has answered or is dead."""
        with self._pool.receiving():
            while not export.answer.done():
                await self._ar.cancel_export(export.id)
                await asyncio.wait([export.answer], timeout=1)
            error, doubted = export.answer.exception(), set(export.sent_to[:-1])
            if isinstance(error, ReplicaLost) and error.silent_actor:
                doubted.add(error.silent_actor)
            for actor in doubted:
                await self._ar.cancel_export_at(actor, export.id)
            if doubted or isinstance(error, ReplicaLost | BrokenTransfer):
                await asyncio.sleep(DRAIN_SECONDS)
        self._admission.free(ticket)

    async def _paint(self, order: DrawOrder, arrived: Mapping[Prompt, Context], size: Size, emit: Emit) -> None:
        """Runs a job for each image. It returns or raises only once the device has stopped reading the contexts."""
        loop, began = asyncio.get_running_loop(), time.monotonic()
        ends: list[asyncio.Future[Exception | None]] = [loop.create_future() for _ in order.seeds]

        def on_pixels(index: int, pixels: np.ndarray, is_preview: bool, step: int, decoding: float) -> None:
            seconds = {"denoise": time.monotonic() - began - decoding, "decode": decoding}
            loop.call_soon_threadsafe(emit, Picture(index, is_preview, step, pixels, seconds))

        def on_end(index: int, error: Exception | None) -> None:
            loop.call_soon_threadsafe(ends[index].set_result, error)

        jobs = [
            Job(
                start=partial(self._painter.start, order.settings, [arrived[prompt] for prompt in prompts], size, seed),
                previews=order.previews,
                on_pixels=partial(on_pixels, index),
                on_end=partial(on_end, index),
                stride=order.stride,
                share=current_trace().share,
            )
            for index, (seed, prompts) in enumerate(zip(order.seeds, order.contexts, strict=True))
        ]
        for job in jobs:
            self._runner.submit(job)
        try:
            for end in ends:
                if error := await asyncio.shield(end):
                    raise error
        finally:
            for job in jobs:
                job.is_cancelled = True
            try:
                await asyncio.wait(ends)
            except asyncio.CancelledError:  # `draw` cancels a task at most once, so this wait is not interrupted
                await asyncio.wait(ends)
                raise


def _load_painter(spec: ReplicaSpec, family: Family) -> Painter[Canvas]:
    if not spec.section.adapters:
        return load_network(spec, family)
    merge = partial(merge_into_tensors, spec.section.adapters, family.checkpoint)
    device, dtype = torch.device(spec.device), getattr(torch, spec.dtype)
    return spec.import_class(family).load(family.checkpoint, device, dtype, spec.quantization, merge)


def _choose_flash_3(device: torch.device, dtype: torch.dtype) -> None:
    """Takes FlashAttention 3 from vLLM, which this stage imports for nothing else."""
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] != 9:
        raise StartError("flash_attention: 3 needs bfloat16 on a GPU of compute capability 9, such as an H100")
    use_flash_3(resolve_name("vllm.vllm_flash_attn:flash_attn_varlen_func"))
