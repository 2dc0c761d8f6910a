"""A speech in a format of sound: in pieces as it is made, or as one file whose header has its length."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import IO

from baton.server.media.audio import Encoder, Pipe
from baton.server.pipelines.speech import SpeechPipeline


async def encoded(speech: SpeechPipeline, format: str, file: IO[bytes] | None = None) -> AsyncGenerator[bytes, None]:
    """Runs the speech, and yields the bytes of its file. Given a `file`, it writes them there instead.

    A speech without any text has no bytes at all.
    """
    pipe, rates = Pipe(), (speech.speaker.sample_rate, speech.body.sample_rate)
    encoder = await asyncio.to_thread(Encoder, file or pipe, format, *rates, speech.body.speed)
    async with aclosing(speech.run()) as chunks:
        async for pcm in chunks:
            await asyncio.to_thread(encoder.write, pcm)
            if data := pipe.take():
                yield data
    if speech.script.text:
        await asyncio.to_thread(encoder.close)
        if data := pipe.take():
            yield data
