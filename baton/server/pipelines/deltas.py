"""A chat's answer as typed deltas, for those that do more with it than pass it on."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

import msgspec

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.server.pipelines import text
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.conversation import media_of
from baton.server.pipelines.text_stream import chunks_in
from baton.server.schemas import ChatBody, Fields, Message
from baton.tasks import Taker

AS_A_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Function(msgspec.Struct, omit_defaults=True):
    name: str | None = None
    arguments: str | None = None


class CallDelta(msgspec.Struct, omit_defaults=True):
    """Some of a tool call. Its first delta has its id and its function's name."""

    index: int
    id: str | None = None
    type: str | None = None
    function: Function = msgspec.field(default_factory=Function)


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] | None = None
    logprobs: list[dict[str, object]] = msgspec.field(default_factory=list)


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    prompt_tokens_details: dict[str, object] | None = None
    completion_tokens_details: dict[str, object] | None = None


class _Logprobs(msgspec.Struct):
    content: list[dict[str, object]] | None = None


class _Choice(msgspec.Struct):
    delta: Delta
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice]
    usage: Usage | None = None


@dataclass
class ChatStream:
    """An answer that has begun. `finish_reason` and `usage` are final once `deltas` has ended."""

    first: tuple[str] | None
    rest: Taker[str]
    omits_tools: bool
    finish_reason: str = "stop"
    usage: Usage = field(default_factory=Usage)

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        entry = self.first
        while entry:
            for delta in self._read(*entry):
                yield delta
            entry = await self.rest.next_entry()

    def _read(self, events: str) -> list[Delta]:
        deltas = []
        for chunk in (msgspec.json.decode(one, type=_Chunk) for one in chunks_in(events)):
            self.usage = chunk.usage or self.usage
            for choice in chunk.choices:
                self.finish_reason = choice.finish_reason or self.finish_reason
                choice.delta.logprobs = (choice.logprobs.content if choice.logprobs else None) or []
                deltas.append(choice.delta)
        return deltas


async def begin_chat(
    request: RequestContext, model: DeployedModel, body: ChatBody, fields: Fields, forgets: bool = False
) -> ChatStream:
    """Starts a chat of one choice, and waits for its first token, so that a refusal is raised here.

    If it `forgets`, the oldest turns are left out while the rest have too many pictures or do not fit the context.
    """
    if body.n > 1:
        raise BadRequest("n: this kind of answer has one choice", "n")
    body = body.model_copy(update={"stream": True})
    while True:
        fewer = _without_oldest(body.messages) if forgets else body.messages
        may_forget = len(fewer) < len(body.messages)
        if not (may_forget and len(media_of(body.messages)) > request.limits.media_items):
            try:
                with request.attempt():
                    return await _first_token(request, model, body, fields)
            except BadRequest as error:
                if not may_forget or error.code != "context_length_exceeded":
                    raise
        body.messages = fewer


async def _first_token(request: RequestContext, model: DeployedModel, body: ChatBody, fields: Fields) -> ChatStream:
    answer = await text.chat(request, model, body, {**fields, **AS_A_STREAM})
    replies = Taker(answer.replies)
    request.held.callback(replies.cancel)  # even if nobody comes to read them
    return ChatStream(await replies.next_entry(), replies, answer.omits_tools)


def _without_oldest(messages: Sequence[Message]) -> list[Message]:
    """Drops about a third of a history, up to a message of the user's. Instructions stay."""
    asked = [index for index, message in enumerate(messages) if message.role == "user"]
    start = asked[max(1, len(asked) // 3)] if len(asked) > 1 else 0
    return [one for index, one in enumerate(messages) if index >= start or one.role in ("system", "developer")]
