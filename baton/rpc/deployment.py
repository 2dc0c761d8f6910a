"""Calls to the replicas of one stage, with Ray's errors turned into ours."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from baton.errors import ApiError, Interrupted
from baton.rpc.register import ReplicaRegister, is_dead
from baton.stages.messages import ReplicaStatus
from baton.telemetry.traces import NO_TRACE, current_trace, detached_context

ANSWER_SECONDS, FRESH_SECONDS = 3.0, 2.0
CUT_SECONDS = 20  # Serve drops a frozen replica sooner, so one that it still lists is well but out of our reach


class ReplicaLost(Interrupted):
    """The replica did not answer. Ray says so before it knows that one has died: `silent_actor` may be at work."""

    def __init__(self, message: str, silent_actor: str | None = None) -> None:
        super().__init__(message)
        self.silent_actor = silent_actor


async def ask_all(handle: DeploymentHandle, method: str, *arguments: Any) -> list[Any]:
    """Each replica's answer or error. Serve's own wait has one timeout for all, so a frozen one would hide the rest."""
    try:
        calls = handle.broadcast(method, *arguments)._fetch_replica_results_async()
        results = await asyncio.wait_for(calls, ANSWER_SECONDS)
    except (TimeoutError, DeploymentUnavailableError):
        return []
    answers = (asyncio.wait_for(result.get_async(), ANSWER_SECONDS) for result in results)
    return await asyncio.gather(*answers, return_exceptions=True)


class StageClient:
    def __init__(self, stage: str, handle: DeploymentHandle) -> None:
        self.stage, self._roll = stage, ReplicaRegister(handle.app_name, handle.deployment_name)
        self._handle = handle
        self._survey: asyncio.Task[list[ReplicaStatus]] | None = None
        self._counting: asyncio.Task[int] | None = None
        self._working = 0
        self._surveyed_at, self._silent_since = -math.inf, math.inf
        self._calls = handle.options(method_name="call")
        self._streams = handle.options(method_name="stream", stream=True)

    async def call(self, method: str, *arguments: Any, key: str = "") -> Any:
        """Calls with the same `key` go to the same replica, if the stage cares."""
        with self._own_errors():
            return await self._calls.options(session_id=key).remote(current_trace(), method, *arguments)

    async def stream(self, method: str, *arguments: Any, key: str = "") -> AsyncGenerator[Any, None]:
        """Closing it early cancels the work in the replica."""
        response = self._streams.options(session_id=key).remote(current_trace(), method, *arguments)
        try:
            with self._own_errors():
                async for item in response:
                    if isinstance(item, ApiError):
                        raise item
                    yield item
        except BaseException:
            response.cancel()
            raise

    async def call_all(self, method: str, *arguments: Any) -> set[str]:
        """Gives the actors that have done it in time."""
        answers = await ask_all(self._handle, "confirm", NO_TRACE, method, *arguments)
        return {answer for answer in answers if isinstance(answer, str)}

    async def call_until_confirmed(self, actor: str, method: str, *arguments: Any) -> None:
        """Returns once that actor has done it or is dead. It may only be behind a link that will come back."""
        while True:
            if await asyncio.to_thread(is_dead, actor) or actor in await self.call_all(method, *arguments):
                return
            await asyncio.sleep(1)

    async def idle_seconds(self, request_id: str) -> float:
        """Since a replica that has a call for this request last did some work. Infinite if none has one."""
        answers = await ask_all(self._handle, "idle_seconds", request_id)
        return min((answer for answer in answers if isinstance(answer, float)), default=math.inf)

    async def statuses(self) -> list[ReplicaStatus]:
        """Of the replicas that work."""
        answers, now = await ask_all(self._handle, "status"), time.monotonic()
        working = [answer for answer in answers if isinstance(answer, ReplicaStatus)]
        is_silent = answers and all(isinstance(one, TimeoutError | ActorUnavailableError) for one in answers)
        goes_on = now < self._surveyed_at + CUT_SECONDS
        self._silent_since = min(now, self._silent_since if goes_on else now) if is_silent else math.inf
        self._working, self._surveyed_at = len(working), now
        return working

    def count_working(self) -> int:
        """As of the last survey. It does not wait for the next, which many may share."""
        if time.monotonic() > self._surveyed_at + FRESH_SECONDS / 4 and (self._survey is None or self._survey.done()):
            self._survey = asyncio.create_task(self.statuses(), context=detached_context())
        return self._working

    async def count_lost(self) -> int:
        """One thread at most waits for a head that does not answer."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(asyncio.to_thread(self._roll.count_lost))
        return await asyncio.shield(self._counting)

    async def is_working(self) -> bool:
        """A busy or frozen replica does not slow those who ask often."""
        if self.count_working() and time.monotonic() < self._surveyed_at + FRESH_SECONDS:
            return True
        if self._survey:
            await asyncio.shield(self._survey)
        return bool(self._working)

    @asynccontextmanager
    async def in_reach(self) -> AsyncIterator[None]:
        """Interrupts the block if the link to the stage is cut, which Ray itself takes minutes to notice."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(FRESH_SECONDS)
                if not await self.is_working() and time.monotonic() > self._silent_since + CUT_SECONDS:
                    return alarm.reschedule(0)

        try:
            async with asyncio.timeout(None) as alarm:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            message = f"The {self.stage} stage cannot be reached from the stage after it. Try again later."
            raise Interrupted(message, code="stage_unreachable") from None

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
