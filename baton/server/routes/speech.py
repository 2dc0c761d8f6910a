"""`/v1/audio/speech`, and the lists of voices and speaking models."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from fastapi import APIRouter, Response

from baton.models.speech import Caption
from baton.server.errors import describe
from baton.server.media.audio import FORMATS
from baton.server.pipelines.catalog import SPEAK
from baton.server.pipelines.script import Script
from baton.server.pipelines.sound_files import encoded
from baton.server.pipelines.speech import SpeechPipeline
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest, naming_no_model
from baton.server.routes.dialect import adopt_dialect, is_omni
from baton.server.routes.streams import ByteStream, EventStream, event
from baton.server.schemas import SpeechBody, documented
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/audio", tags=["speech"])

IN_MEMORY_BYTES, READ_BYTES = 16 << 20, 1 << 20


@router.get("/voices")
async def list_voices(catalog: Served, request: ThisRequest, model: str | None = None) -> dict[str, Any]:
    with naming_no_model(request):
        chosen = catalog.choose(model, SPEAK, must_be_ready=False)
    as_names = is_omni(chosen, chosen.config.aliases.get(model or "") or {})
    return {"voices": [voice if as_names else {"id": voice, "name": voice} for voice in chosen.voice_names]}


@router.get("/models")
async def list_speaking_models(catalog: Served) -> dict[str, Any]:
    return {"models": [{"id": model.name} for model in catalog.models if SPEAK.is_possible(model)]}


@router.post("/speech", openapi_extra=documented(SpeechBody))
async def speak(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Speaks a text, and sends the sound as it is made."""
    body = parse_fields(SpeechBody, fields)
    request.check("input", len(body.input), "speech_characters")
    model = adopt_dialect(request, catalog.choose(body.model, SPEAK), fields)
    if request.is_omni and "response_format" not in fields:
        body.response_format = "wav"
    speech = await SpeechPipeline.planned(request, model, body, fields)
    format, headers = FORMATS[body.response_format], {"x-seed": str(speech.seed)}
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        return EventStream(_events(request, speech, body), headers)
    if body.stream_format or not format.states_length:
        return ByteStream(encoded(speech, body.response_format), format.content_type, headers)
    file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115  # it outlives this call; dropping it closes it
    async with aclosing(encoded(speech, body.response_format, file)) as steps:
        async for _ in steps:
            pass
    return ByteStream(_contents(file), format.content_type, headers | {"content-length": str(file.seek(0, 2))})


async def _contents(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    with file:
        file.seek(0)
        while data := await asyncio.to_thread(file.read, READ_BYTES):
            yield data


async def _events(request: ThisRequest, speech: SpeechPipeline, body: SpeechBody) -> AsyncGenerator[str, None]:
    def speech_event(kind: str, **details: Any) -> str:
        return event({"type": f"speech.audio.{kind}", **details}, f"speech.audio.{kind}")

    format, script, shown = body.response_format, speech.script, 0
    try:
        async with aclosing(encoded(speech, format)) as chunks:
            async for data in chunks:
                captions, shown = [_described(script, one) for one in script.captions[shown:]], len(script.captions)
                yield speech_event(
                    "delta", audio=base64.b64encode(data).decode(), response_format=format, captions=captions
                )
    except Exception as error:
        if not speech.frames:
            raise
        yield speech_event("error", **describe(error)[1])
        return
    read, written = speech.input_tokens, speech.frames
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    yield speech_event("done", usage=usage, finish_reason=speech.finish_reason, timings=request.timings())


def _described(script: Script, caption: Caption) -> dict[str, Any]:
    start, end = script.times_of(caption)
    return {
        "text": script.text[caption.start_character : caption.end_character],
        "start_character": caption.start_character,
        "end_character": caption.end_character,
        "start": round(start, 3),
        "end": round(end, 3),
    }
