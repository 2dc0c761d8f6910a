"""One request's dealings with the stages: its place in the queue, its deadline, and its retries."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from baton.cluster.deployed import DeployedModel
from baton.config import LimitsConfig
from baton.errors import ApiError, BadRequest, Interrupted
from baton.server.pipelines.admission import Queue
from baton.server.pipelines.deadline import while_advancing
from baton.server.pipelines.timings import Timings
from baton.tasks import gather

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1  # in which a replica whose engine has died ends itself, and so gets no retry
PROMPTS = ("messages", "prompt", "prompt_embeds")
UNITS = {"ar": "text_tokens", "diffusion": "image_tokens", "acoustic": "speech_characters"}


@dataclass(eq=False)
class RequestContext:
    id: str
    limits: LimitsConfig
    queues: dict[str, Queue]  # the gateway's, by what they count
    held: ExitStack = field(default_factory=ExitStack)  # until the response has ended
    retries: int = 0
    began: float = field(default_factory=time.monotonic)
    firsts: dict[str, float] = field(default_factory=dict)  # seconds until the first token, preview or audio
    timings: Timings = field(default_factory=Timings)
    failure: ApiError | None = None  # what the client was told
    salt: str = ""  # keeps what the stages cache for one API key from all others
    is_stranger: bool = False  # has no key, on a route that is open without one
    model_name: str = ""  # as soon as it is known
    model: DeployedModel = field(init=False)
    _stage: str = ""

    def mark_first(self, kind: str) -> None:
        self.firsts.setdefault(kind, time.monotonic() - self.began)

    def enter(self, model: DeployedModel, stage: str) -> None:
        """As early as can be, so that a refusal costs little. `stage` is the last one that the request needs."""
        self.model, self.model_name, self._stage = model, model.config.served_name, stage
        self._take("requests", 1)
        self.weigh(0)

    def weigh(self, work: int) -> None:
        self._take(UNITS[self._stage], work)

    def check(self, param: str, amount: int, limit: str) -> None:
        if amount > (most := getattr(self.limits, limit)):
            raise BadRequest(f"{param}: {amount} is more than the limit of {most} {limit.replace('_', ' ')}", param)

    def check_options(self, fields: Mapping[str, Any]) -> None:
        """vLLM reads these on the loop that also answers for its replica's health."""
        sizes = {name: len(str(value)) for name, value in fields.items() if name not in PROMPTS}
        self.check(max(sizes, key=sizes.__getitem__, default=""), sum(sizes.values()), "option_characters")

    def hold_bytes(self, count: int) -> None:
        self.held.enter_context(self.holding_bytes(count))

    def holding_bytes(self, count: int) -> AbstractContextManager[None]:
        return self._holding("bytes of requests", count, self.limits.pending_bytes)

    def _holding(self, what: str, amount: int, room: int) -> AbstractContextManager[None]:
        return self.queues.setdefault(what, Queue(what)).holding(amount, room)

    async def stream(
        self, stage: str, method: str, order: Callable[[], Any], key: str = "", resumes: bool = False
    ) -> AsyncGenerator[Any, None]:
        """After a replica's death it calls again with a new `order()`; if there has been output, only if `resumes`."""
        has_output = False
        while True:
            before = self.retries  # calls that run side by side and die together count once
            try:
                async with aclosing(self.model.stages[stage].stream(method, order(), key=key)) as items:
                    while (item := await self._next(items)) is not None:
                        has_output = True
                        yield item
                return
            except Interrupted as error:
                if before == self.limits.retries or (has_output and not resumes):
                    raise
                self.retries = max(self.retries, before + 1)
                logger.warning("Calling the %s stage again: %s", stage, error.message)
                await asyncio.sleep(PAUSE_SECONDS)

    async def tokens(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        """vLLM sends the first event of a text with its first token."""
        async with aclosing(events):
            async for event in events:
                self.mark_first("token")
                yield event

    async def _next(self, items: AsyncGenerator[Any, None]) -> Any:
        async with while_advancing(self.limits.silence_seconds, self._idle_seconds):
            return await anext(items, None)

    async def _idle_seconds(self) -> float:
        """Since any replica that has this request last did some work."""
        return min(await gather(stage.idle_seconds(self.id) for stage in self.model.stages.values()))

    def _take(self, unit: str, amount: int) -> None:
        room = getattr(self.model.config.queue, unit) * self.model.size_of(self._stage)
        what = f"{unit.replace('_', ' ')} for the {self._stage} stage of {self.model_name}"
        self.held.enter_context(self._holding(what, amount, room))


CURRENT = ContextVar[RequestContext]("visit")


async def _visit(request: Request) -> RequestContext:
    return request.scope["visit"]


ThisVisit = Annotated[RequestContext, Depends(_visit)]
