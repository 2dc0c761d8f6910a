"""Calls to the replicas of one stage, with Ray's errors turned into ours."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import ActorDiedError, RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from baton.errors import Unavailable
from baton.stages.messages import ReplicaStatus

ANSWER_SECONDS = 3.0


class ReplicaLost(Unavailable):
    """The replica did not answer. Unless it is known to be dead, it may still be at work."""

    def __init__(self, message: str, is_dead: bool = False) -> None:
        super().__init__(message, code="stage_unavailable")
        self.is_dead = is_dead


class StageClient:
    def __init__(self, stage: str, handle: DeploymentHandle) -> None:
        self.stage = stage
        self._handle = handle
        self._calls = handle.options(method_name="call")
        self._streams = handle.options(method_name="stream", stream=True)

    async def call(self, method: str, *arguments: Any) -> Any:
        with self._own_errors():
            return await self._calls.remote(method, *arguments)

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        """Closing it early cancels the work in the replica."""
        response = self._streams.remote(method, *arguments)
        try:
            with self._own_errors():
                async for item in response:
                    yield item
        except BaseException:
            response.cancel()
            raise

    async def tell_all(self, method: str, *arguments: Any) -> None:
        """For a hint that does no harm if it is lost."""
        await self._broadcast("call", method, *arguments)

    async def statuses(self) -> list[ReplicaStatus]:
        """Of the replicas that work."""
        return [answer for answer in await self._broadcast("status") if isinstance(answer, ReplicaStatus)]

    async def _broadcast(self, method: str, *arguments: Any) -> list[Any]:
        try:
            response = self._handle.broadcast(method, *arguments)
            return await response.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            return []

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except RayTaskError as error:
            raise error.cause from error
        except (RayActorError, DeploymentUnavailableError) as error:
            is_dead = isinstance(error, ActorDiedError | DeploymentUnavailableError)
            raise ReplicaLost(f"A replica of the {self.stage} stage was lost. Try again.", is_dead) from error
