"""`/v1/audio/speech`, and the lists of voices and speaking models."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from fastapi import APIRouter, Request, Response

from baton.server.errors import describe
from baton.server.media.audio import FORMATS, Encoder, Pipe
from baton.server.media.intake import Media
from baton.server.pipelines.catalog import SPEAK, Served, naming_no_model
from baton.server.pipelines.context import ThisVisit
from baton.server.pipelines.speech import SpeechPipeline
from baton.server.routes.streams import ByteStream, EventStream, event
from baton.server.schemas import SpeechBody, documented
from baton.server.unread import IN_SPEECH, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/audio", tags=["speech"])

IN_MEMORY_BYTES, READ_BYTES = 16 << 20, 1 << 20


@router.get("/voices")
async def list_voices(catalog: Served, visit: ThisVisit, model: str | None = None) -> dict[str, Any]:
    with naming_no_model(visit):
        speaker = catalog.choose(model, SPEAK, must_be_ready=False).family.speaker
    return {"voices": [{"id": voice, "name": voice} for voice in (speaker.voices if speaker else ())]}


@router.get("/models")
async def list_speaking_models(catalog: Served) -> dict[str, Any]:
    return {"models": [{"id": model.name} for model in catalog.models if SPEAK.is_possible(model)]}


@router.post("/speech", openapi_extra=documented(SpeechBody))
async def speak(request: Request, catalog: Served, media: Media, visit: ThisVisit) -> Response:
    """Speaks a text, and sends the sound as it is made."""
    fields = await catalog.read(request)
    body = parse_fields(SpeechBody, fields)
    refuse_unread(fields, IN_SPEECH)
    visit.check("input", len(body.input), "speech_characters")
    visit.enter(catalog.choose(body.model, SPEAK), "acoustic")
    visit.weigh(len(body.input))
    narration = await SpeechPipeline.of(visit, body, fields, media)
    format, headers = FORMATS[body.response_format], {"x-seed": str(narration.utterances[0].seed)}
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        return EventStream(_events(narration, body), headers)
    if body.stream_format or not format.states_length:
        return ByteStream(_encoded(narration, body), format.content_type, headers)
    file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115  # it outlives this call; dropping it closes it
    async with aclosing(_encode_into(file, narration, body)) as steps:
        async for _ in steps:
            pass
    return ByteStream(_contents(file), format.content_type, headers | {"content-length": str(file.seek(0, 2))})


async def _encode_into(
    file: Pipe | IO[bytes], narration: SpeechPipeline, body: SpeechBody
) -> AsyncGenerator[None, None]:
    """Pauses each time that it has written more."""
    rate = narration.speaker.sample_rate
    encoder = await asyncio.to_thread(Encoder, file, body.response_format, rate, body.sample_rate, body.speed)
    async with aclosing(narration.run()) as chunks:
        async for pcm in chunks:
            await asyncio.to_thread(encoder.write, pcm)
            yield
    await asyncio.to_thread(encoder.close)
    yield


async def _encoded(narration: SpeechPipeline, body: SpeechBody) -> AsyncGenerator[bytes, None]:
    pipe = Pipe()
    async with aclosing(_encode_into(pipe, narration, body)) as steps:
        async for _ in steps:
            if data := pipe.take():
                yield data


async def _contents(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    with file:
        file.seek(0)
        while data := await asyncio.to_thread(file.read, READ_BYTES):
            yield data


async def _events(narration: SpeechPipeline, body: SpeechBody) -> AsyncGenerator[str, None]:
    def speech_event(kind: str, **details: Any) -> str:
        return event({"type": f"speech.audio.{kind}", **details}, f"speech.audio.{kind}")

    try:
        async with aclosing(_encoded(narration, body)) as chunks:
            async for data in chunks:
                yield speech_event("delta", audio=base64.b64encode(data).decode(), response_format=body.response_format)
    except Exception as error:
        if not narration.frames:
            raise
        yield speech_event("error", **describe(error)[1])
        return
    read, written = narration.input_tokens, narration.frames
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    yield speech_event("done", usage=usage, finish_reason=narration.finish_reason, timings=narration.timings.fields)
