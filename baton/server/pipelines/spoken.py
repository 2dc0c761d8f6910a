"""A chat's answer that is spoken while it is written: each sentence goes to the voice once the next has begun."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.server.pipelines.deltas import ChatStream, Delta
from baton.server.pipelines.sentences import SentenceCutter
from baton.server.pipelines.speech import SpeechPipeline
from baton.tasks import merged

USUAL_CHARACTERS = 1000  # of an answer, for its place in the voice's queue


def speak_along(
    chat: ChatStream, speech: SpeechPipeline, sound: AsyncGenerator[bytes, None]
) -> AsyncGenerator[Delta | bytes, None]:
    """Yields the answer's deltas and its sound, each as it comes. `sound` runs `speech`, and encodes it."""
    return merged(_dictate(chat, speech), sound)


async def _dictate(chat: ChatStream, speech: SpeechPipeline) -> AsyncGenerator[Delta | bytes, None]:
    cutter = SentenceCutter()
    async with aclosing(chat.deltas()) as deltas:
        async for delta in deltas:
            yield delta  # before any of its sound
            for sentence in cutter.feed(delta.content or ""):
                await speech.add(sentence)
    if cutter.rest.strip():
        await speech.add(cutter.rest)
    speech.end_text()
