"""The Ray Serve deployment of every stage. It imports its stage by name, so that the gateway need not."""

import asyncio
import contextvars
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from baton.errors import ApiError, StartError
from baton.stages.client import StageClient
from baton.stages.messages import Load, ReplicaSpec, ReplicaStatus, Seat
from baton.stages.processes import collect_rarely, kill_descendants
from baton.stages.seats import take_seat, turn_to_load

logger = logging.getLogger(__name__)

VIGIL_SECONDS = 0.5
STAGES = {
    "ar": "baton.stages.ar.stage:ArStage",
    "diffusion": "baton.stages.diffusion.stage:DiffusionStage",
    "acoustic": "baton.stages.acoustic.stage:AcousticStage",
}
SOLO = "baton.stages.acoustic.solo:SoloStage"


class Stage(ABC):
    """Built as `Stage(spec, **clients)`, on the replica's event loop, with a client for each stage that it calls."""

    async def start(self) -> None:  # noqa: B027
        """Called once, before any request, for the part of starting that must wait on the event loop."""

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    async def check_health(self) -> None:
        """Raises if the replica should be replaced."""


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, spec: ReplicaSpec, environment: Mapping[str, str], seats: Sequence[Seat], **handles: DeploymentHandle
    ) -> None:
        if seats:
            seat, self._seat_lock = await asyncio.to_thread(take_seat, spec, seats)
            spec = replace(spec, gpu_share=seat.share)
            os.environ.update(CUDA_VISIBLE_DEVICES=",".join(seat.gpus), CUDA_DEVICE_ORDER="PCI_BUS_ID")
        os.environ.update(environment)  # torch, Triton and UCX read theirs when imported
        collect_rarely()
        self._spec = spec
        clients = {stage: StageClient(stage, handle) for stage, handle in handles.items()}
        try:
            build = resolve_name(SOLO if spec.stage == "acoustic" and not clients else STAGES[spec.stage])
            with turn_to_load(spec):
                self._stage: Stage = build(spec, **clients)
                await self._stage.start()
        except StartError:
            raise
        except Exception as error:
            raise StartError(f"{type(error).__name__}: {error}") from error
        self._vigil = asyncio.create_task(self._keep_vigil(), context=contextvars.Context())

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._stage, method)(*arguments)

    async def stream(self, method: str, *arguments: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(getattr(self._stage, method)(*arguments)) as items:
                async for item in items:
                    yield item
        except Exception as error:
            await self.check_health()  # if the replica itself has failed, that is the error to tell
            if not isinstance(error, ApiError):
                raise
            yield error  # Serve would log it with its causes, which may quote the request

    async def status(self) -> ReplicaStatus:
        await self.check_health()
        node = ray.util.get_node_ip_address()
        return ReplicaStatus(self._spec.model, self._spec.stage, "ready", node, os.getpid(), self._stage.load())

    async def check_health(self) -> None:
        """Serve calls this too, and replaces a replica that does not answer."""
        await self._stage.check_health()

    async def _keep_vigil(self) -> None:
        """A replica that has failed ends itself. Its callers then know at once, and know that it writes no more."""
        try:
            while True:
                await asyncio.sleep(VIGIL_SECONDS)
                await self.check_health()
        except Exception as error:
            logger.error("This replica ends: %s", error)
            kill_descendants()
            os._exit(1)
