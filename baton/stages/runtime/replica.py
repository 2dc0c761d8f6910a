"""The Ray Serve deployment of every stage. It imports its stage by name, so that the gateway need not."""

import asyncio
import hashlib
import logging
import logging.handlers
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
from baton.processes import collect_rarely, hide_gpu_packages, keep_returning_memory, kill_descendants, usable_cores
from baton.rpc.deployment import Deployment
from baton.rpc.messages import Call, Load, ReplicaStatus
from baton.rpc.register import ReplicaRegister
from baton.stages.runtime.environment import choose_network_devices, environment
from baton.stages.runtime.gpus import check_gpu_tools, explain_gpu_failure
from baton.stages.runtime.locks import claim_slot, turn_to_load
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec
from baton.stages.runtime.weights.lease import Lease
from baton.telemetry.logs import start_telemetry
from baton.telemetry.traces import flush_traces, start_detached, traced

logger = logging.getLogger(__name__)

WATCHDOG_SECONDS, SURVEY_SECONDS = 0.5, 4


class Stage(ABC):
    """The work of one replica. It is built on the event loop, from the spec and a client of each kind that it calls."""

    async def start(self) -> None:  # noqa: B027
        """Called once, before any request, for the part of starting that must wait on the event loop."""

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def worked_at(self) -> float:
        """When it last computed for any request, by `time.monotonic`."""

    async def check_health(self) -> None:  # noqa: B027
        """Raises if the replica should be replaced."""


class Replica:
    """Starts a `Stage`, passes calls on to it, and ends the process if it fails."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, spec: ReplicaSpec, slots: Sequence[GpuSlot], **handles: DeploymentHandle
    ) -> None:
        context = serve.get_replica_context()
        self._spec, self._register = spec, ReplicaRegister(context.app_name, context.deployment)
        self._node, self._id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_actor_id()
        self._is_ready = False
        self._requests: list[str] = []  # the id of each call under way
        start_telemetry(spec.logs, spec.collector, model=spec.model, stage=spec.stage, replica=self._id[:8])
        clients = [kind.client(Deployment(kind.stage, handles[kind.stage])) for kind in spec.kind.calls]
        self._callees = [client.deployment for client in clients]
        _keep_serves_log_open()
        try:
            spec = await self._prepare(spec, slots)
            build = resolve_name(spec.kind.replica)
            with turn_to_load(spec):
                self._stage: Stage = build(spec, *clients)
                await self._stage.start()
        except Exception as error:
            reason = str(error) if isinstance(error, StartError) else f"{type(error).__name__}: {error}"
            is_replacement = self._register.count_lost() > 0  # the failure of a first start is told by whoever began it
            logger.log(logging.WARNING if is_replacement else logging.INFO, "This replica could not start: %s", reason)
            raise StartError(explain_gpu_failure(reason) if spec.device == "cuda" else reason) from error
        keep_returning_memory()
        self._register.sign_in(self._id)
        self._is_ready = True
        logger.info("This replica is ready")
        start_detached(self._watchdog())
        for callee in self._callees:
            start_detached(_keep_surveying(callee))

    async def _prepare(self, spec: ReplicaSpec, slots: Sequence[GpuSlot]) -> ReplicaSpec:
        """Gets the checkpoint, the GPUs and the environment ready, and completes the spec with them."""
        if spec.origin:
            if spec.device == "cuda":
                check_gpu_tools()
            source = await asyncio.to_thread(locate_model, spec.origin.source, spec.origin.commit)
            if source.missing:
                logger.info("Downloading %d MB", sum(source.missing.values()) / 1e6)
            threads = min(spec.threads, max(1, usable_cores() // spec.section.count_workers()))
            spec = replace(spec, folder=(await asyncio.to_thread(source.download)).folder, threads=threads)
        if slots:
            slot, self._slot_lock = await asyncio.to_thread(claim_slot, spec, slots)
            spec = spec.in_slot(slot)
            os.environ.update(CUDA_VISIBLE_DEVICES=",".join(slot.gpus), CUDA_DEVICE_ORDER="PCI_BUS_ID")
        os.environ.update(environment(spec))
        if spec.shares_weights:
            # At once, since a holder waits only so long for a dead replica's replacement.
            self._lease = Lease(_holder_address(spec))
            spec = replace(spec, holder=self._lease.address)
        choose_network_devices(self._node)
        collect_rarely()
        if spec.device == "cpu":
            hide_gpu_packages()
        return spec

    def __del__(self) -> None:
        """Signs out. Serve calls this when the replica has been drained, and also after a failed start."""
        if self._is_ready:
            logger.info("This replica retires")
            self._register.sign_out(self._id)
            flush_traces()

    async def call(self, call: Call) -> Any:
        with self._observed(call):
            return await getattr(self._stage, call.method)(*call.arguments)

    async def confirm(self, call: Call) -> str:
        """Makes the call, and answers with this actor's id."""
        await self.call(call)
        return self._id

    async def stream(self, call: Call) -> AsyncIterator[Any]:
        try:
            with self._observed(call):
                async with aclosing(getattr(self._stage, call.method)(*call.arguments)) as items:
                    async for item in items:
                        yield item
        except Exception as error:
            await self.check_health()  # if the replica itself has failed, that is the error to tell
            if not isinstance(error, ApiError):
                raise
            yield error  # Serve would log it with its causes, which may quote the request

    async def idle_seconds(self, request_id: str) -> float:
        """How long this replica has not worked, if it has the request. Work for others brings its turn nearer."""
        return time.monotonic() - self._stage.worked_at() if request_id in self._requests else math.inf

    async def status(self) -> ReplicaStatus:
        """Says how this replica is. One that is cut off from a stage that it calls lives on, as the link may return."""
        await self.check_health()
        spec, state = self._spec, "unavailable" if any(callee.is_cut_off() for callee in self._callees) else "ready"
        return ReplicaStatus(spec.model, spec.stage, state, self._node, os.getpid(), self._stage.load(), self._id)

    async def check_health(self) -> None:
        """Raises if the stage has failed. Serve calls this too, and replaces a replica that does not answer."""
        await self._stage.check_health()

    @contextmanager
    def _observed(self, call: Call) -> Iterator[None]:
        """Traces and logs a call. An error's text may quote the request, so only its class is told."""
        began, request_id = time.monotonic(), call.trace.request_id
        outcome = "closed"  # by the caller, who has had enough or has gone
        trace = replace(call.trace, share=call.trace.share.in_lane(call.method))
        with traced(trace, f"{self._spec.stage} {call.method}") as span:
            self._requests.append(request_id)
            try:
                yield
                outcome = "done"
            except Exception as error:
                outcome = type(error).__name__
                span.set_status(StatusCode.ERROR, outcome)
                raise
            finally:
                self._requests.remove(request_id)
                span.set_attributes({"model": self._spec.model, "replica": self._id[:8], "outcome": outcome})
                if request_id:
                    details = {"outcome": outcome, "seconds": round(time.monotonic() - began, 4)}
                    logger.info(call.method, extra={"details": details})

    async def _watchdog(self) -> None:
        """Ends this process once the stage has failed. Its callers then know at once that it will write no more."""
        try:
            while True:
                await asyncio.sleep(WATCHDOG_SECONDS)
                await self.check_health()
        except Exception as error:
            logger.error("This replica ends: %s", error)
            kill_descendants()
            os._exit(1)


def _keep_serves_log_open() -> None:
    """Keeps Serve's log handler from being closed, as all handlers are when a library such as vLLM sets up logging.

    A controller that restarts asks each replica for that handler's file, and stops those that cannot answer.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.handlers.MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]


async def _keep_surveying(callee: Deployment) -> None:
    """Has a cut link noticed even while no request needs it."""
    while True:
        await asyncio.sleep(SURVEY_SECONDS)
        callee.count_working()


def _holder_address(spec: ReplicaSpec) -> str:
    """An address that is the same for the replicas of one model, with the same weights, on one device of one node."""
    identity = repr((ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES"), spec.weights_id))
    return f"baton-weights-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
