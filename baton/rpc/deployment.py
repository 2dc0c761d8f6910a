"""Calls to the replicas of one stage, with Ray's errors turned into ours."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any

from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from baton.errors import ApiError, Interrupted
from baton.rpc.messages import Call, ReplicaStatus
from baton.rpc.ray_private import broadcast, is_dead
from baton.rpc.register import ReplicaRegister
from baton.tasks import watched
from baton.telemetry.traces import NO_TRACE, start_detached

ANSWER_SECONDS, FRESH_SECONDS = 3.0, 2.0
REMEMBERED_KILLS = 64
CUT_SECONDS = 20  # Serve drops a frozen replica sooner, so one that it still lists is well but out of our reach


class ReplicaLost(Interrupted):
    """The replica did not answer. Ray says so before it knows that one has died: `silent_actor` may be at work."""

    def __init__(self, message: str, silent_actor: str | None = None) -> None:
        super().__init__(message)
        self.silent_actor = silent_actor


class NotDelivered(ReplicaLost):
    """Serve gave the call to a replica that was dead already, so this attempt says nothing about the request."""


async def ask_all(handle: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Each replica's answer or error. Each has a timeout of its own, so that a frozen one does not hide the rest."""
    try:
        results = await asyncio.wait_for(broadcast(handle, method, *arguments), ANSWER_SECONDS)
    except (TimeoutError, DeploymentUnavailableError):
        return []
    answers = (asyncio.wait_for(result.get_async(), ANSWER_SECONDS) for result in results)
    return await asyncio.gather(*answers, return_exceptions=True)


class Deployment:
    """The caller's end of the hop through Ray. The other end is `baton.stages.runtime.replica.Replica`."""

    def __init__(self, stage: str, handle: DeploymentHandle) -> None:
        self.stage, self._handle = stage, handle
        self._calls = handle.options(method_name="call")
        self._streams = handle.options(method_name="stream", stream=True)
        self._register = ReplicaRegister(handle.app_name, handle.deployment_name)
        self._survey: asyncio.Task[list[ReplicaStatus]] | None = None
        self._counting: asyncio.Task[int] | None = None
        self._working: list[ReplicaStatus] = []
        self._kills: dict[str, float] = {}  # when each kill for want of memory was first heard of, by Ray's report
        self._surveyed_at, self._silent_since = -math.inf, math.inf

    async def call(self, call: Call, key: str = "") -> Any:
        """Has one replica answer a call. Calls with the same `key` go to the same one, if the stage routes by key."""
        with self._own_errors():
            return await self._calls.options(session_id=key).remote(call)

    async def stream(self, call: Call, key: str = "") -> AsyncGenerator[Any, None]:
        """As `call`, for a method that yields. Closing the stream early cancels the work in the replica."""
        response = self._streams.options(session_id=key).remote(call)
        try:
            with self._own_errors():
                async for item in response:
                    if isinstance(item, ApiError):
                        raise item
                    yield item
        except BaseException:
            with suppress(Exception):  # it raises the error that has ended the call, if one has
                response.cancel()
            raise

    async def call_all(self, method: str, *arguments: object) -> set[str]:
        """Calls every replica, and returns the actors that have answered in time."""
        answers = await ask_all(self._handle, "confirm", Call(method, arguments, trace=NO_TRACE))
        return {answer for answer in answers if isinstance(answer, str)}

    async def call_until_confirmed(self, actor: str, method: str, *arguments: object) -> None:
        """Calls again until that actor has answered or is dead. It may only be behind a link that will come back."""
        while not await asyncio.to_thread(is_dead, actor):
            if actor in await self.call_all(method, *arguments):
                return
            await asyncio.sleep(1)

    async def idle_seconds(self, request_id: str) -> float:
        """How long ago a replica that has a call for this request last did some work. Infinite if none has one."""
        answers = await ask_all(self._handle, "idle_seconds", request_id)
        return min((answer for answer in answers if isinstance(answer, float)), default=math.inf)

    async def statuses(self) -> list[ReplicaStatus]:
        """Surveys the replicas, and returns the status of each one that works."""
        answers = await ask_all(self._handle, "status")
        working = [answer for answer in answers if isinstance(answer, ReplicaStatus) and answer.state == "ready"]
        now = time.monotonic()
        if not answers or not all(isinstance(one, TimeoutError | ActorUnavailableError) for one in answers):
            self._silent_since = math.inf
        elif self._silent_since == math.inf or now >= self._surveyed_at + CUT_SECONDS:
            self._silent_since = now
        self._working, self._surveyed_at = working, now
        return working

    def count_working(self) -> int:
        """How many replicas worked at the last survey. It starts another if that is old, and does not wait for it."""
        if time.monotonic() > self._surveyed_at + FRESH_SECONDS / 4 and (self._survey is None or self._survey.done()):
            self._survey = start_detached(self.statuses())
        return len(self._working)

    async def count_lost(self) -> int:
        """How many replicas have died or frozen. At most one thread waits for a head that does not answer."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(asyncio.to_thread(self._register.count_lost))
        return await asyncio.shield(self._counting)

    async def is_working(self) -> bool:
        """Whether any replica works. A fresh survey is taken on trust, so a frozen replica does not slow the answer."""
        if self.count_working() and time.monotonic() < self._surveyed_at + FRESH_SECONDS:
            return True
        if self._survey:
            await asyncio.shield(self._survey)
        return bool(self._working)

    async def waiting_part(self) -> float:
        """The part of the stage's work that waits for its turn, from 0 to 1, by a fresh survey."""
        await self.is_working()
        queued = sum(replica.load.queued for replica in self._working)
        return queued and queued / (queued + sum(replica.load.running for replica in self._working))

    def is_cut_off(self) -> bool:
        """Whether the surveys show that Serve lists replicas which are out of this process's reach."""
        return self._surveyed_at > self._silent_since + CUT_SECONDS

    def in_reach(self) -> AbstractAsyncContextManager[None]:
        """Interrupts the block if the link to the stage is cut, which Ray itself takes minutes to notice."""
        return watched(self._until_cut, delay=FRESH_SECONDS)

    async def _until_cut(self) -> Interrupted:
        while await self.is_working() or not self.is_cut_off():  # noqa: ASYNC110
            await asyncio.sleep(FRESH_SECONDS)
        message = f"The {self.stage} stage cannot be reached from the stage after it. Try again later."
        return Interrupted(message, code="stage_unreachable")

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        sent_at = time.monotonic()
        try:
            yield
        except RayTaskError as error:
            if not isinstance(error.cause, RayError):
                raise error.cause from error
            raise ReplicaLost(f"A replica of the {self.stage} stage was stopped. Try again.") from error
        except OutOfMemoryError as error:
            raise self._killed_for_memory(str(error), sent_at) from error
        except (RayError, DeploymentUnavailableError) as error:
            silent = error.actor_id if isinstance(error, ActorUnavailableError) else None
            raise ReplicaLost(f"A replica of the {self.stage} stage was lost. Try again.", silent) from error

    def _killed_for_memory(self, report: str, sent_at: float) -> ReplicaLost:
        """The error for a replica that Ray has killed. Serve goes on sending it calls until its health checks fail."""
        first_heard = self._kills.setdefault(report, time.monotonic())
        self._kills = dict(list(self._kills.items())[-REMEMBERED_KILLS:])
        kind = NotDelivered if first_heard < sent_at else ReplicaLost
        return kind(f"A replica of the {self.stage} stage was killed, since its machine ran out of memory. Try again.")
