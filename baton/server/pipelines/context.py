"""One request's dealings with the stages of any models: its places in their queues, its deadline, and its retries."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, aclosing, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError, BadRequest, DeadlineExceeded, Interrupted, Overloaded
from baton.server.media.fetch import Fetcher
from baton.server.media.intake import MediaReader
from baton.stages.kind import StageClient
from baton.tasks import gather, watched

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1  # in which a replica whose engine has died ends itself, and so gets no retry
CHECKS = 4  # of a request's progress within its limit, so that one late answer of a busy replica ends nothing

Item = TypeVar("Item")


class RequestContext:
    def __init__(self, request_id: str, fetcher: Fetcher, queues: Counter[str]) -> None:
        """`queues` is the gateway's: how much of each kind of work it has taken on."""
        self.id, self.limits, self._queues = request_id, fetcher.limits, queues
        self.media = MediaReader(fetcher, self.hold_bytes)
        self.held = ExitStack()  # its places in the queues, until the response has ended
        self.began = time.monotonic()
        self.retries = 0
        self.firsts: dict[str, float] = {}  # seconds until the first token, preview or audio
        self.phases = defaultdict[str, float](float)  # the seconds spent in each
        self.failure: ApiError | None = None  # what the client was told
        self.salt = ""  # keeps what the stages cache for one API key from all others
        self.is_stranger = False  # has no key, on a route that is open without one
        self.is_omni = False  # is answered in the dialect of vLLM-Omni
        self.model_name = ""  # of the first model that it needs, for the logs and metrics
        self._clients: list[StageClient] = []  # of all the stages that may work on it

    def check(self, param: str, amount: int, limit: str) -> None:
        """Refuses a parameter whose amount is above that key of the configuration's `limits`."""
        if amount > (most := getattr(self.limits, limit)):
            raise BadRequest(f"{param}: {amount} is more than the limit of {most} {limit.replace('_', ' ')}", param)

    def admit(self, model: DeployedModel, client: StageClient) -> None:
        """Takes a place in the queue of the last stage that a task needs. Call it early, so a refusal costs little."""
        self.model_name = self.model_name or model.config.served_name
        self._clients += model.clients.values()
        self._enqueue(model, client.deployment.stage, "requests", 1)
        self.add_work(model, client, 0)

    def add_work(self, model: DeployedModel, client: StageClient, work: int) -> None:
        """Counts work against a stage's queue, in the unit of its kind."""
        stage = client.deployment.stage
        self._enqueue(model, stage, model.kinds[stage].queue_unit, work)

    def hold_bytes(self, count: int) -> None:
        self.held.enter_context(self.holding_bytes(count))

    def holding_bytes(self, count: int) -> AbstractContextManager[None]:
        return self._holding("bytes of requests", count, self.limits.pending_bytes)

    async def with_retries(
        self, call: Callable[[], AsyncGenerator[Item, None]], resumes: bool = False
    ) -> AsyncGenerator[Item, None]:
        """Yields a call's items, and calls again if a replica dies. After any output, it does so only if `resumes`."""
        has_output = False
        while True:
            before = self.retries  # calls that run side by side and die together count once
            try:
                async with aclosing(call()) as items:
                    while (item := await self._next(items)) is not None:
                        has_output = True
                        yield item
                return
            except Interrupted as error:
                if before == self.limits.retries or (has_output and not resumes):
                    raise
                self.retries = max(self.retries, before + 1)
                logger.warning("Calling again: %s", error.message)
                await asyncio.sleep(PAUSE_SECONDS)

    def mark_first(self, output: str) -> None:
        self.firsts.setdefault(output, time.monotonic() - self.began)

    def add_phases(self, seconds: Mapping[str, float]) -> None:
        for phase, spent in seconds.items():
            self.phases[phase] += spent

    def timings(self) -> dict[str, float]:
        """Where the time went, as a response tells it."""
        return {f"{phase}_ms": round(1000 * spent, 2) for phase, spent in self.phases.items()}

    async def _next(self, items: AsyncGenerator[Item, None]) -> Item | None:
        asked, limit = time.monotonic(), self.limits.silence_seconds
        async with watched(lambda: self._until_stalled(asked, limit), delay=limit / CHECKS):
            return await anext(items, None)

    async def _until_stalled(self, advanced: float, limit: float) -> DeadlineExceeded:
        """Returns the error to raise, once no replica that has this request has worked for `limit` seconds."""
        while True:
            with suppress(Exception):  # stages that cannot be asked, for whatever reason, have shown no progress
                idle = min(await gather(client.deployment.idle_seconds(self.id) for client in self._clients))
                advanced = max(advanced, time.monotonic() - idle)
            if (left := advanced + limit - time.monotonic()) <= 0:
                message = f"The request did not advance for {limit:g} seconds, and was given up."
                return DeadlineExceeded(message, code="deadline_exceeded")
            await asyncio.sleep(min(left, limit / CHECKS))

    def _enqueue(self, model: DeployedModel, stage: str, unit: str, amount: int) -> None:
        room = getattr(model.config.queue, unit) * model.count_replicas(stage)
        queue = f"{unit.replace('_', ' ')} for the {stage} stage of {model.config.served_name}"
        self.held.enter_context(self._holding(queue, amount, room))

    @contextmanager
    def _holding(self, queue: str, amount: int, room: int) -> Iterator[None]:
        """Counts an amount against a queue. One with room takes any, so small requests keep no large one out."""
        if self._queues[queue] >= room:
            raise Overloaded(f"The server is at its limit of {room:,} {queue}. Try again soon.", code="overloaded")
        self._queues[queue] += amount
        try:
            yield
        finally:
            self._queues[queue] -= amount


CURRENT = ContextVar[RequestContext]("request")
