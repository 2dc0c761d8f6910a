"""A chat answer that is spoken. Its words are the `transcript` of its `audio`, and it has no `content`."""

import base64
import io
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from fastapi import Response
from fastapi.responses import JSONResponse

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest, renaming_fields
from baton.models.speech import with_a_voice
from baton.server.pipelines.catalog import SPEAK, Catalog
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.deltas import ChatStream, Delta, begin_chat
from baton.server.pipelines.sound_files import encoded
from baton.server.pipelines.speech import SpeechPipeline
from baton.server.pipelines.spoken import USUAL_CHARACTERS, speak_along
from baton.server.pipelines.text_stream import DONE
from baton.server.routes.aliases import under_alias
from baton.server.routes.streams import EventStream, event, tools_header
from baton.server.schemas import ChatBody, Fields, Message, VoiceBody
from baton.validation import parse_fields

# A client sends a spoken answer back as the id of its sound. Nothing is stored, so the id holds the words.
ID_START = "audio_words_"
NEVER_EXPIRES = 2**31 - 1
Outputs = AsyncGenerator[Delta | bytes, None]


def restore_spoken_answers(messages: Sequence[Message]) -> None:
    """Gives each earlier answer that has only `audio` its words as `content`."""
    for message in messages:
        if isinstance(audio := getattr(message, "audio", None), dict):
            message.content = message.content or _words_of(audio)
            delattr(message, "audio")


def _words_of(audio: dict[str, Any]) -> str:
    if isinstance(audio.get("transcript"), str):
        return audio["transcript"]
    if (given := str(audio.get("id"))).startswith(ID_START):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(given.removeprefix(ID_START)).decode()
    raise BadRequest("messages: an earlier answer's audio is not this server's; send its words as content", "messages")


async def admit_voice(request: RequestContext, catalog: Catalog, fields: Fields) -> SpeechPipeline:
    """The speech for an answer that is yet to be written. `fields` are those of a request for speech."""
    fields = under_alias(catalog, {name: value for name, value in fields.items() if value is not None})
    fields = with_a_voice(fields)
    body = parse_fields(VoiceBody, fields)
    return await SpeechPipeline.admitted(request, catalog.choose(body.model, SPEAK), body, fields, USUAL_CHARACTERS)


async def answer_aloud(
    request: RequestContext, catalog: Catalog, model: DeployedModel, body: ChatBody, fields: Fields
) -> Response:
    request.model_name = model.config.served_name
    sound = {"seed": fields.get("seed"), **body.audio.model_dump(exclude={"format"}), "model": body.speech_model}
    with renaming_fields({name: f"audio.{name}" for name in VoiceBody.model_fields} | {"model": "speech_model"}):
        speech = await admit_voice(request, catalog, sound)
    chat = await begin_chat(request, model, body, fields)
    format = (body.audio.format or ("pcm" if body.stream else "wav")).removesuffix("16")
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
    headers = tools_header(chat.omits_tools) | {"x-seed": str(speech.seed)}
    if body.stream:
        outputs = speak_along(chat, speech, encoded(speech, format))
        return EventStream(_chunks(chat, outputs, head, bool(body.stream_options.include_usage)), headers)
    async with aclosing(speak_along(chat, speech, encoded(speech, format, file := io.BytesIO()))) as outputs:
        deltas = [output async for output in outputs if isinstance(output, Delta)]
    choice = {"index": 0, "message": _message(deltas, file.getvalue()), "finish_reason": chat.finish_reason}
    choice["logprobs"] = _logprobs(deltas)
    totals = {"usage": msgspec.to_builtins(chat.usage), "timings": request.timings()}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice]} | totals, headers=headers)


def _message(deltas: Sequence[Delta], sound: bytes) -> dict[str, Any]:
    words, thought = "".join(one.content or "" for one in deltas), "".join(one.reasoning or "" for one in deltas)
    calls: dict[int, dict[str, Any]] = {}
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        whole = calls.setdefault(
            call.index, {"id": call.id, "type": "function", "function": {"name": "", "arguments": ""}}
        )
        whole["function"]["name"] += call.function.name or ""
        whole["function"]["arguments"] += call.function.arguments or ""
    audio = {**_identity(words), "data": base64.b64encode(sound).decode(), "transcript": words}
    return {
        "role": "assistant",
        "content": None,
        "reasoning": thought or None,
        "tool_calls": list(calls.values()) or None,
        "audio": audio if words.strip() else None,
    }


async def _chunks(
    chat: ChatStream, outputs: Outputs, head: dict[str, Any], with_usage: bool
) -> AsyncGenerator[str, None]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, Any], finish_reason: str | None = None, logprobs: object = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
        return event(head | {"choices": [choice]})

    words = ""
    async with aclosing(outputs):
        yield chunk({"role": "assistant"})
        async for output in outputs:
            if isinstance(output, bytes):
                yield chunk({"audio": {"data": base64.b64encode(output).decode()}})
                continue
            words += output.content or ""
            delta = {
                "audio": output.content and {"transcript": output.content},
                "reasoning": output.reasoning,
                "tool_calls": msgspec.to_builtins(output.tool_calls),
            }
            if any(delta.values()) or output.logprobs:
                yield chunk({name: value for name, value in delta.items() if value}, None, _logprobs([output]))
    yield chunk({"audio": _identity(words)} if words else {}, chat.finish_reason)
    if with_usage:
        yield event(head | {"choices": [], "usage": msgspec.to_builtins(chat.usage)})
    yield DONE


def _identity(words: str) -> dict[str, Any]:
    return {"id": ID_START + base64.urlsafe_b64encode(words.encode()).decode(), "expires_at": NEVER_EXPIRES}


def _logprobs(deltas: Sequence[Delta]) -> dict[str, Any] | None:
    content = [entry for delta in deltas for entry in delta.logprobs]
    return {"content": content} if content else None
