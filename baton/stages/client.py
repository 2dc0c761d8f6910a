"""Calls to the replicas of one stage, with Ray's errors turned into ours."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray._private.state import actors  # the public call needs the dashboard
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from baton.errors import ApiError, Interrupted
from baton.stages.messages import ReplicaStatus

ANSWER_SECONDS, FRESH_SECONDS = 3.0, 2.0


class ReplicaLost(Interrupted):
    """The replica did not answer. Until it is known to be dead, it may still be at work."""

    def __init__(self, message: str, silent_actor: str | None = None) -> None:
        super().__init__(message)
        self._silent_actor = silent_actor

    async def known_dead(self) -> None:
        """Ray reports a replica that it cannot reach before it knows whether that one has died."""
        while self._silent_actor:
            if (await asyncio.to_thread(actors, self._silent_actor)).get("State", "DEAD") == "DEAD":
                return
            await asyncio.sleep(1)


class StageClient:
    def __init__(self, stage: str, handle: DeploymentHandle) -> None:
        self.stage = stage
        self._handle = handle
        self._survey: asyncio.Task[list[ReplicaStatus]] | None = None
        self._worked_at = -math.inf
        self._calls = handle.options(method_name="call")
        self._streams = handle.options(method_name="stream", stream=True)

    async def call(self, method: str, *arguments: Any, key: str = "") -> Any:
        """Calls with the same `key` go to the same replica, if the stage cares."""
        with self._own_errors():
            return await self._calls.options(session_id=key).remote(method, *arguments)

    async def stream(self, method: str, *arguments: Any, key: str = "") -> AsyncGenerator[Any, None]:
        """Closing it early cancels the work in the replica."""
        response = self._streams.options(session_id=key).remote(method, *arguments)
        try:
            with self._own_errors():
                async for item in response:
                    if isinstance(item, ApiError):
                        raise item
                    yield item
        except BaseException:
            response.cancel()
            raise

    async def tell_all(self, method: str, *arguments: Any) -> None:
        """For a hint that does no harm if it is lost."""
        await self._broadcast("call", method, *arguments)

    async def statuses(self) -> list[ReplicaStatus]:
        """Of the replicas that work."""
        working = [answer for answer in await self._broadcast("status") if isinstance(answer, ReplicaStatus)]
        self._worked_at = time.monotonic() if working else -math.inf
        return working

    async def is_working(self) -> bool:
        """Many may ask at once, and a busy or frozen replica does not slow those who ask often."""
        age = time.monotonic() - self._worked_at
        if age > FRESH_SECONDS / 4 and (self._survey is None or self._survey.done()):
            self._survey = asyncio.create_task(self.statuses())
        return age < FRESH_SECONDS or (self._survey is not None and bool(await asyncio.shield(self._survey)))

    async def _broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Serve's own wait has one timeout for all, so a frozen replica would hide the others' answers."""
        try:
            calls = self._handle.broadcast(method, *arguments)._fetch_replica_results_async()
            results = await asyncio.wait_for(calls, ANSWER_SECONDS)
        except (TimeoutError, DeploymentUnavailableError):
            return []
        answers = (asyncio.wait_for(result.get_async(), ANSWER_SECONDS) for result in results)
        return await asyncio.gather(*answers, return_exceptions=True)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except RayTaskError as error:
            if not isinstance(error.cause, RayError):
                raise error.cause from error
            raise ReplicaLost(f"A replica of the {self.stage} stage was stopped. Try again.") from error
        except (RayError, DeploymentUnavailableError) as error:
            silent = error.actor_id if isinstance(error, ActorUnavailableError) else None
            raise ReplicaLost(f"A replica of the {self.stage} stage was lost. Try again.", silent) from error
