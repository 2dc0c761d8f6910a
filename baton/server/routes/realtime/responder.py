"""The model's side of a session: one answer at a time, when the client asks for it or a turn is owed one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.errors import ApiError, BadRequest
from baton.server.routes.items import Item
from baton.server.routes.realtime.answer import Answer
from baton.server.routes.realtime.connection import Connection
from baton.server.routes.realtime.conversation import only_part


@dataclass
class _UnderWay:
    answer: Answer
    turns: list[Item]  # that it answers
    cancelled: asyncio.Future[str] = field(default_factory=asyncio.Future)  # gets the reason
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Responder:
    def __init__(self, connection: Connection, until_transcribed: Callable[[], Awaitable[None]]) -> None:
        self._connection, self._until_transcribed = connection, until_transcribed
        self._current: _UnderWay | None = None
        self.unanswered: list[Item] = []  # the turns that the server has detected, and no answer has seen

    @property
    def current_id(self) -> str | None:
        return self._current.answer.id if self._current else None

    @property
    def owes_an_answer(self) -> bool:
        """Whether an unanswered turn has words in it, and was not only noise."""
        return any(only_part(turn).transcript for turn in self.unanswered)

    def begin(self, answer: Answer, history: Sequence[Item]) -> None:
        if self._current:
            message = "A response is under way. Wait for it, or cancel it."
            raise BadRequest(message, code="conversation_already_has_active_response")
        self._current = _UnderWay(answer, [])
        if answer.joins_the_conversation:
            self._current.turns, self.unanswered = self.unanswered, []
        self._connection.start(self._see_through(self._current, history))

    async def cancel(self, reason: str) -> None:
        """Ends the answer that is under way, if one is, and returns once the client has been told."""
        if current := self._current:
            if not current.cancelled.done():
                current.cancelled.set_result(reason)
            await current.ended.wait()

    async def until_idle(self) -> None:
        while self._current:
            await self._current.ended.wait()

    async def _see_through(self, current: _UnderWay, history: Sequence[Item]) -> None:
        """Runs an answer until it ends, fails or is cancelled, and tells the client which."""
        await current.answer.begin()
        work = self._connection.start(self._run(current.answer, history))
        ends: list[asyncio.Future[Any]] = [work, current.cancelled]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        await asyncio.wait([work])
        cause = current.cancelled.result() if work.cancelled() else work.result()
        await current.answer.end(cause)
        if cause == "turn_detected" and not current.answer.has_said_anything:  # that may turn out to be a cough
            self.unanswered += current.turns
        self._current = None
        current.ended.set()

    async def _run(self, answer: Answer, history: Sequence[Item]) -> ApiError | None:
        await self._until_transcribed()
        try:
            with self._connection.new_request() as request:
                await answer.run(request, self._connection.catalog, [item for item in history if _has_content(item)])
        except ApiError as error:
            return error
        return None


def _has_content(item: Item) -> bool:
    """False for a turn without words, an answer of which nothing was heard, and a call that was cut off."""
    if isinstance(item.content, list):
        return any(part.words or part.image_url for part in item.content)
    return item.status != "incomplete"
