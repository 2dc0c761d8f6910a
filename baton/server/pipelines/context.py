"""One request's dealings with the stages of any models: its places in their queues, its deadline, and its retries."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError, BadRequest, DeadlineExceeded, Interrupted, Overloaded
from baton.fairness import Share, size_class
from baton.rpc.deployment import NotDelivered
from baton.server.media.fetch import Fetcher
from baton.server.media.intake import MediaReader
from baton.server.media.links import LinkStore
from baton.server.pipelines.queues import Queue
from baton.server.pipelines.retries import Quarantine
from baton.stages.kind import StageClient
from baton.tasks import gather, read_ahead, watched
from baton.telemetry.traces import set_share

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1  # in which a replica whose engine has died ends itself, and so gets no retry
MOST_UNDELIVERED = 30  # calls of one request that do not count as attempts; Serve needs far fewer pauses to notice
CHECKS = 4  # of a request's progress within its limit, so that one late answer of a busy replica ends nothing
SECOND_LOOK_SECONDS = 2  # in which a replica shows its progress, after the whole machine was paused
WORK_OVERSHOOT, BYTES_OVERSHOOT = 2, 1.25  # see `Queue.has_room`

Item = TypeVar("Item")


@dataclass
class Commons:
    """What all the requests of one gateway share."""

    fetcher: Fetcher
    links: LinkStore = field(default_factory=LinkStore)
    bytes: Queue = field(default_factory=Queue)
    queues: defaultdict[tuple[str, str, str], Queue] = field(default_factory=lambda: defaultdict(Queue))
    quarantines: defaultdict[str, Quarantine] = field(default_factory=lambda: defaultdict(Quarantine))

    def has_requests(self, model: str) -> bool:
        """Whether any request for this model is under way. Another thread may ask."""
        return any(queue.entries for (name, _, _), queue in list(self.queues.items()) if name == model)


class RequestContext:
    def __init__(self, request_id: str, commons: Commons) -> None:
        self.id, self.limits, self._commons = request_id, commons.fetcher.limits, commons
        self.links = commons.links
        self.media = MediaReader(commons.fetcher, self.holding_bytes, commons.links)
        self.held = ExitStack()  # its places in the queues, until the response has ended
        self.held.enter_context(self.media.held)
        self.began = time.monotonic()
        self.client = Share()  # whose room and turns it takes
        self.key_name = ""
        self.wait_seconds = self.limits.silence_seconds  # the longest that it would wait for its turn
        self.retries = 0
        self.usage = Counter[str]()  # tokens, images and milliseconds of sound, so far
        self.firsts: dict[str, float] = {}  # seconds until the first token, preview or audio
        self.phases = defaultdict[str, float](float)  # the seconds spent in each
        self.failure: ApiError | None = None  # what the client was told
        self.is_answered = False  # in full, and without a failure
        self.salt = ""  # keeps what the stages cache for one API key from all others
        self.is_stranger = False  # has no key, on a route that is open without one
        self.is_rationed = False  # its key may make only so many requests a minute, so none should be a guess
        self.is_omni = False  # is answered in the dialect of vLLM-Omni
        self.model_name = ""  # of the first model that it needs, for the logs and metrics
        self._calls_in_line = 0  # for the quarantine, whose other requests have deadlines of their own
        self._clients: list[StageClient] = []  # of all the stages that may work on it

    def check(self, param: str, amount: int, limit: str) -> None:
        """Refuses a parameter whose amount is above that key of the configuration's `limits`."""
        if amount > (most := getattr(self.limits, limit)):
            raise BadRequest(f"{param}: {amount} is more than the limit of {most} {limit.replace('_', ' ')}", param)

    def admit(self, model: DeployedModel, client: StageClient, unit: str = "") -> None:
        """Takes a place in the queue of the last stage that a task needs. Call it early, so a refusal costs little.

        `unit` is that of the task's work, if it is not the one of the stage's kind.
        """
        self.model_name = self.model_name or model.config.served_name
        self._clients += model.clients.values()
        stage = client.deployment.stage
        self._queue_with_room(model, stage, unit or model.kinds[stage].queue_unit)
        self._hold(self._queue_with_room(model, stage, "requests"), 1)

    async def add_work(self, model: DeployedModel, client: StageClient, work: int, unit: str = "") -> None:
        """Counts work against a stage's queue, and puts it in the lane of its size."""
        stage = client.deployment.stage
        queue = self._queue_with_room(model, stage, unit or model.kinds[stage].queue_unit)
        backlog = queue.seconds_for(queue.ahead_of(self.client)) or 0
        self._hold(queue, work)
        set_share(self.client.in_lane(size_class(work)))
        if (
            backlog > self.wait_seconds
            and (wait := backlog * await client.deployment.waiting_part()) > self.wait_seconds
        ):
            raise Overloaded(
                f"This request would wait about {wait:,.0f} seconds for the {stage} stage of "
                f"{model.config.served_name}, and its deadline is {self.wait_seconds:g}. Try again later.",
                retry_seconds=wait - self.wait_seconds,
            )

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, gives back the places and the media that it took, so that it can be tried otherwise."""
        before = self.held, self.media.held, self.media.pixels
        with ExitStack() as taken:
            self.held = self.media.held = taken
            try:
                yield
            except BaseException:
                self.media.pixels = before[2]
                raise
            finally:
                self.held, self.media.held = before[:2]
            self.held.enter_context(taken.pop_all())

    @contextmanager
    def holding_bytes(self, count: int) -> Iterator[None]:
        queue, room = self._commons.bytes, self.limits.pending_bytes
        if count and not queue.has_room(self.client, room, BYTES_OVERSHOOT):
            raise Overloaded(f"The server is at its limit of {room:,} bytes of requests. Try again soon.")
        with queue.holding(self.client, count):
            yield

    async def with_retries(
        self, call: Callable[[], AsyncGenerator[Item, None]], resumes: bool = False
    ) -> AsyncGenerator[Item, None]:
        """Yields a call's items, and calls again if a replica dies. After any output, it does so only if `resumes`."""
        has_output, is_again, undelivered = False, False, 0
        while True:
            before = self.retries  # calls that run side by side and die together count once
            try:
                attempt = read_ahead(self._in_quarantine(call, before == self.limits.retries)) if is_again else call()
                async with aclosing(attempt) as items:
                    while (item := await self._next(items)) is not None:
                        has_output = True
                        yield item
                return
            except Interrupted as error:
                if isinstance(error, NotDelivered) and undelivered < MOST_UNDELIVERED and (resumes or not has_output):
                    undelivered += 1
                elif before == self.limits.retries or (has_output and not resumes):
                    raise
                else:
                    self.retries, is_again = max(self.retries, before + 1), True
                    logger.warning("Calling again: %s", error.message)
                await asyncio.sleep(PAUSE_SECONDS)

    async def answer_of(self, call: Callable[[], AsyncGenerator[Item, None]]) -> Item:
        """The one item of a call, with retries. Once that is here, what becomes of its replica does not matter."""
        async with aclosing(self.with_retries(call)) as items:
            return await anext(items)

    async def _in_quarantine(
        self, call: Callable[[], AsyncGenerator[Item, None]], is_last: bool
    ) -> AsyncGenerator[Item, None]:
        async with AsyncExitStack() as attempt:
            self._calls_in_line += 1
            try:
                await attempt.enter_async_context(self._commons.quarantines[self.model_name].attempt(self, is_last))
            finally:
                self._calls_in_line -= 1
            items = await attempt.enter_async_context(aclosing(call()))
            try:
                async for item in items:
                    yield item
            except Interrupted:
                await asyncio.sleep(PAUSE_SECONDS)  # or the next last attempt could go to the replica that is ending
                raise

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
        is_overdue = False
        while True:
            with suppress(Exception):  # stages that cannot be asked, for whatever reason, have shown no progress
                idle = min(await gather(client.deployment.idle_seconds(self.id) for client in self._clients))
                advanced = max(advanced, time.monotonic() - idle)
            if self._calls_in_line:
                advanced = time.monotonic()
            left = advanced + limit - time.monotonic()
            if left <= 0 and is_overdue:
                message = f"The request did not advance for {limit:g} seconds, and was given up."
                return DeadlineExceeded(message, code="deadline_exceeded")
            is_overdue = left <= 0
            await asyncio.sleep(min(SECOND_LOOK_SECONDS if is_overdue else left, limit / CHECKS))

    def _queue_with_room(self, model: DeployedModel, stage: str, unit: str) -> Queue:
        """One of a stage's queues. Raises if it has no room for this client."""
        name, room = model.config.served_name, getattr(model.config.queue, unit) * model.count_replicas(stage)
        queue = self._commons.queues[name, stage, unit]
        if not queue.has_room(self.client, room, WORK_OVERSHOOT):
            limit = f"{room:,} {unit.replace('_', ' ')} for the {stage} stage of {name}"
            retry_seconds = queue.seconds_for(queue.total - room + 1)
            raise Overloaded(f"The server is at its limit of {limit}. Try again soon.", retry_seconds=retry_seconds)
        return queue

    def _hold(self, queue: Queue, amount: int) -> None:
        self.held.enter_context(queue.holding(self.client, amount, lambda: self.is_answered))


CURRENT = ContextVar[RequestContext]("request")
