"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
import math
import zlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from baton.errors import BadRequest
from baton.models.transcription import Segment
from baton.server.pipelines.catalog import TRANSCRIBE, Catalog
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.transcription import TranscriptionPipeline
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.routes.streams import EventStream, event
from baton.server.schemas import Fields, TranscriptionBody, documented
from baton.server.unread import IN_TRANSCRIPTIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/audio", tags=["transcription"])

DOCUMENTED = documented(TranscriptionBody, "multipart/form-data")
TIMED_FORMATS = ("verbose_json", "srt", "vtt")
SEEK_STEPS = 100  # in a second


@router.post("/transcriptions", openapi_extra=DOCUMENTED)
async def transcribe(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Writes down what is said in a recording."""
    return await _respond(fields, catalog, request, translates=False)


@router.post("/translations", openapi_extra=DOCUMENTED)
async def translate(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Writes down in English what is said in a recording."""
    return await _respond(fields, catalog, request, translates=True)


async def _respond(fields: Fields, catalog: Catalog, request: RequestContext, translates: bool) -> Response:
    refuse_unread(fields, IN_TRANSCRIPTIONS, files=("file",))
    body = parse_fields(TranscriptionBody, fields)
    format = body.response_format
    if body.stream and format in TIMED_FORMATS:
        raise BadRequest(f"stream: its events have no times, so they cannot make {format}; leave one out", "stream")
    transcript = TranscriptionPipeline(request, catalog.choose(body.model, TRANSCRIBE), body, translates)
    await transcript.read(body.file, "file")
    if body.stream:
        return EventStream(_events(transcript))
    text = await transcript.finish(wants_segments=format in TIMED_FORMATS)
    if format == "text":
        return PlainTextResponse(text and f"{text}\n")
    if format in ("srt", "vtt"):
        subtitles = as_srt(transcript.segments) if format == "srt" else as_vtt(transcript.segments)
        return PlainTextResponse(subtitles, media_type="text/vtt" if format == "vtt" else None)
    answer = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)}}
    details = _details(transcript, body, translates) if format == "verbose_json" else {}
    return JSONResponse(answer | details | {"timings": request.timings()})


async def _events(transcript: TranscriptionPipeline) -> AsyncGenerator[str, None]:
    async with aclosing(transcript.run(wants_drafts=True)) as texts:
        async for text in texts:
            yield event({"type": "transcript.text.delta", "delta": text}, "transcript.text.delta")
    languages = [{"code": transcript.language}] if transcript.language else []
    yield event(
        {"type": "transcript.text.done", "text": transcript.text, "languages": languages}, "transcript.text.done"
    )


def _details(transcript: TranscriptionPipeline, body: TranscriptionBody, translates: bool) -> dict[str, Any]:
    segments = [
        {
            "id": index,
            "seek": int(SEEK_STEPS * one.start),
            **vars(one),
            "temperature": body.temperature,
            "compression_ratio": len(one.text.encode()) / len(zlib.compress(one.text.encode())),
        }
        for index, one in enumerate(transcript.segments)
    ]
    return {
        "task": "translate" if translates else "transcribe",
        "language": "english" if translates else transcript.language_name,
        "duration": round(transcript.seconds, 3),
        "segments": segments,
    }


def as_srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_clock(one.start, ',')} --> {_clock(one.end, ',')}\n{_line(one).replace('-->', '->')}\n\n"
        for number, one in enumerate(segments, 1)
    )


def as_vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(one.start, '.')} --> {_clock(one.end, '.')}\n{html.escape(_line(one), quote=False)}\n\n"
        for one in segments
    )


def _line(segment: Segment) -> str:
    """A segment's text on one line, since a blank one would end its subtitle."""
    return " ".join(segment.text.split())


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
