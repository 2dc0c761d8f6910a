"""Passes on the `ar` stage's answer to a request for text, and has a stream go on elsewhere if its replica dies."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from baton.errors import Interrupted
from baton.server.pipelines.context import RequestContext
from baton.stages.ar.client import Text, Tokens

EVENT_START, EVENT_END = "data: {", "\n\n"
DONE = f"data: [DONE]{EVENT_END}"
IDENTITY = ("id", "created")  # the same in all the chunks of a stream


async def relay_text(
    request: RequestContext,
    call: Callable[[Sequence[Tokens]], AsyncGenerator[Text, None]],
    is_stream: bool,
    resumes: bool,
) -> AsyncGenerator[str, None]:
    """Yields the replies of `call`, which is given what has been written so far, and counts their tokens."""
    written: list[Tokens] = []
    first, last, is_resumed = "", Text(""), False

    def attempt() -> AsyncGenerator[Text, None]:
        nonlocal is_resumed
        if last.is_finished:
            raise Interrupted("A replica was lost as the answer ended. Try again.")
        is_resumed = bool(first)
        return call(tuple(written))

    async with aclosing(request.with_retries(attempt, resumes)) as texts:
        async for text in texts:
            request.usage["input_tokens"] += text.input_tokens - last.input_tokens
            request.usage["output_tokens"] += sum(len(tokens.ids) for tokens in text.written)
            written += text.written
            first, last = first or text.reply, text
            if is_stream:
                request.mark_first("token")  # vLLM sends its first event with the first token
            yield _as_part_of(first, text.reply) if is_resumed else text.reply
            if text.reply.endswith(DONE):
                return


def chunks_in(events: str) -> list[str]:
    """The JSON text of each of these events, of which the last of a stream has none."""
    return [event.removeprefix("data: ") for event in events.split(EVENT_END) if event.startswith(EVENT_START)]


def _as_part_of(first: str, events: str) -> str:
    """Gives the events of another replica the id and time that the stream began with."""
    opening = json.loads(chunks_in(first)[0])
    identity = {name: opening[name] for name in IDENTITY}

    def renamed(event: str) -> str:
        if not event.startswith(EVENT_START):
            return event
        return f"data: {json.dumps(json.loads(event.removeprefix('data: ')) | identity, separators=(',', ':'))}"

    return EVENT_END.join(map(renamed, events.split(EVENT_END)))
