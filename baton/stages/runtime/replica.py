"""The Ray Serve deployment of every stage. It imports its stage by name, so that the gateway need not."""

import asyncio
import contextvars
import hashlib
import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import ray
from opentelemetry.trace import StatusCode
from ray import serve
from ray.serve.handle import DeploymentHandle

from baton.errors import ApiError, StartError
from baton.models.registry import locate_model
from baton.placement.devices import count_workers, environment
from baton.processes import collect_rarely, kill_descendants, usable_cores
from baton.rpc.deployment import StageClient
from baton.rpc.register import ReplicaRegister
from baton.stages.messages import Load, ReplicaStatus
from baton.stages.runtime.gpu_start import check_gpu_tools, explain_gpu_failure
from baton.stages.runtime.locks import claim_slot, turn_to_load
from baton.stages.runtime.network import choose_devices
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec
from baton.stages.runtime.weights.lease import Lease
from baton.telemetry.logs import start_logs
from baton.telemetry.traces import RequestTrace, flush_traces, following, start_tracing

logger = logging.getLogger(__name__)

VIGIL_SECONDS = 0.5
STAGES = {
    "ar": "baton.stages.ar.replica:ArStage",
    "diffusion": "baton.stages.diffusion.replica:DiffusionStage",
    "acoustic": "baton.stages.acoustic.vocoder:AcousticStage",
}
SOLO = "baton.stages.acoustic.synthesiser:SoloStage"


class Stage(ABC):
    """Built as `Stage(spec, **clients)`, on the replica's event loop, with a client for each stage that it calls."""

    async def start(self) -> None:  # noqa: B027
        """Called once, before any request, for the part of starting that must wait on the event loop."""

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def worked_at(self) -> float:
        """When it last computed for any request, by `time.monotonic`."""

    @abstractmethod
    async def check_health(self) -> None:
        """Raises if the replica should be replaced."""


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, spec: ReplicaSpec, seats: Sequence[GpuSlot], **handles: DeploymentHandle
    ) -> None:
        context, self._node = serve.get_replica_context(), ray.util.get_node_ip_address()
        self._spec, self._id = spec, ray.get_runtime_context().get_actor_id()
        self._roll = ReplicaRegister(context.app_name, context.deployment)
        self._vigil: asyncio.Task[None] | None = None
        self._requests: list[str] = []  # the id of each call under way
        start_logs(spec.logs, model=spec.model, stage=spec.stage, replica=self._id[:8])
        start_tracing(spec.trace_endpoint, f"baton-{spec.stage}")
        try:
            self._stage = await self._start(spec, seats, {name: StageClient(name, handles[name]) for name in handles})
        except Exception as error:
            reason = str(error) if isinstance(error, StartError) else f"{type(error).__name__}: {error}"
            logger.warning("This replica could not start: %s", reason)
            raise StartError(explain_gpu_failure(reason) if spec.device == "cuda" else reason) from error
        self._roll.sign_in(self._id)
        logger.info("This replica is ready")
        self._vigil = asyncio.create_task(self._watchdog(), context=contextvars.Context())

    async def _start(self, spec: ReplicaSpec, seats: Sequence[GpuSlot], clients: dict[str, StageClient]) -> Stage:
        if spec.origin:
            if spec.device == "cuda":
                check_gpu_tools()
            source = await asyncio.to_thread(locate_model, spec.origin.source, spec.origin.commit)
            if source.missing:
                logger.info("Downloading %d MB", sum(source.missing.values()) / 1e6)
            threads = min(spec.threads, max(1, usable_cores() // count_workers(spec.config, spec.stage)))
            spec = replace(spec, folder=(await asyncio.to_thread(source.download)).folder, threads=threads)
        if seats:
            seat, self._seat_lock = await asyncio.to_thread(claim_slot, spec, seats)
            spec = spec.on(seat)
            os.environ.update(CUDA_VISIBLE_DEVICES=",".join(seat.gpus), CUDA_DEVICE_ORDER="PCI_BUS_ID")
        os.environ.update(environment(spec))  # torch, Triton and UCX read theirs when imported
        if spec.shares_weights:
            # At once, since a holder waits only so long for a dead replica's replacement.
            self._lease = Lease(_holder_address(spec))
            spec = replace(spec, holder=self._lease.address)
        choose_devices(self._node)
        collect_rarely()
        build = resolve_name(SOLO if spec.stage == "acoustic" and not clients else STAGES[spec.stage])
        with turn_to_load(spec):
            stage: Stage = build(spec, **clients)
            await stage.start()
        return stage

    def __del__(self) -> None:
        """Serve calls it when the replica has been drained, and after a failed start."""
        if self._vigil:
            logger.info("This replica retires")
            self._roll.sign_out(self._id)
            flush_traces()

    async def call(self, trail: RequestTrace, method: str, *arguments: Any) -> Any:
        with self._observed(trail, method):
            return await getattr(self._stage, method)(*arguments)

    async def confirm(self, trail: RequestTrace, method: str, *arguments: Any) -> str:
        await self.call(trail, method, *arguments)
        return self._id

    async def stream(self, trail: RequestTrace, method: str, *arguments: Any) -> AsyncIterator[Any]:
        try:
            with self._observed(trail, method):
                async with aclosing(getattr(self._stage, method)(*arguments)) as items:
                    async for item in items:
                        yield item
        except Exception as error:
            await self.check_health()  # if the replica itself has failed, that is the error to tell
            if not isinstance(error, ApiError):
                raise
            yield error  # Serve would log it with its causes, which may quote the request

    async def idle_seconds(self, request_id: str) -> float:
        """Work for others counts too: it brings a request that waits nearer to its turn."""
        return time.monotonic() - self._stage.worked_at() if request_id in self._requests else math.inf

    async def status(self) -> ReplicaStatus:
        await self.check_health()
        spec = self._spec
        return ReplicaStatus(spec.model, spec.stage, "ready", self._node, os.getpid(), self._stage.load(), self._id)

    async def check_health(self) -> None:
        """Serve calls this too, and replaces a replica that does not answer."""
        await self._stage.check_health()

    @contextmanager
    def _observed(self, trail: RequestTrace, method: str) -> Iterator[None]:
        """An error's text may quote the request, so only its kind is told."""
        began, outcome = time.monotonic(), "closed"  # by the caller, who has had enough or has gone
        with following(trail, f"{self._spec.stage} {method}") as span:
            self._requests.append(trail.request_id)
            try:
                yield
                outcome = "done"
            except Exception as error:
                outcome = type(error).__name__
                span.set_status(StatusCode.ERROR, outcome)
                raise
            finally:
                self._requests.remove(trail.request_id)
                span.set_attributes({"model": self._spec.model, "replica": self._id[:8], "outcome": outcome})
                if trail.request_id:
                    details = {"outcome": outcome, "seconds": round(time.monotonic() - began, 4)}
                    logger.info(method, extra={"details": details})

    async def _watchdog(self) -> None:
        """A replica that has failed ends itself. Its callers then know at once, and know that it writes no more."""
        try:
            while True:
                await asyncio.sleep(VIGIL_SECONDS)
                await self.check_health()
        except Exception as error:
            logger.error("This replica ends: %s", error)
            kill_descendants()
            os._exit(1)


def _holder_address(spec: ReplicaSpec) -> str:
    """The same for the replicas of one model, with the same weights, on one device of one node."""
    identity = repr((ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES"), spec.weights_id))
    return f"baton-weights-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
