"""`/v1/chat/completions`, and `/v1/completions`, which continues a text without a chat template."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response

from baton.server.pipelines import conversation, text
from baton.server.pipelines.catalog import CHAT, DRAW, EDIT, READ_MEDIA, Catalog
from baton.server.pipelines.drawing import DrawingPipeline
from baton.server.pipelines.thought import ThoughtSplitter
from baton.server.routes.chat_images import answer_with_images
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.routes.dialect import adopt_dialect, as_omni_reads, is_omni
from baton.server.routes.streams import DONE, EventStream, event
from baton.server.schemas import ChatBody, CompletionBody, Fields, documented
from baton.server.unread import IN_CHATS, IN_COMPLETIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

ONLY_FOR_DRAWING = ("height", "width", "num_inference_steps")


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def complete_chat(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Answers in text, or with images if the request asks for them or the model writes no text."""
    request.check("messages", conversation.count_parts(fields.get("messages")), "message_parts")
    body = parse_fields(ChatBody, fields)
    request.check("messages", conversation.count_characters(body.messages), "prompt_characters")
    refuse_unread(fields, IN_CHATS)
    has_media, draws = conversation.has_media(body.messages), _asks_for_images(body, fields, catalog)
    task = (EDIT if has_media else DRAW) if draws else (READ_MEDIA if has_media else CHAT)
    model = adopt_dialect(request, catalog.choose(body.model, task), fields)
    if request.is_omni and (draws or model.family.builds_chat_prompts):
        body.messages = as_omni_reads(body.messages)
    if draws:
        drawing = await DrawingPipeline.from_chat(request, model, body.messages, fields)
        return await answer_with_images(drawing, body, request.is_omni)
    answer = await text.chat(request, model, body, fields)
    return await _respond(answer, body.stream, body.include_reasoning)


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def complete_text(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Continues one or several prompts."""
    body = parse_fields(CompletionBody, fields)
    refuse_unread(fields, IN_COMPLETIONS)
    answer = await text.complete(request, catalog.choose(body.model, CHAT), body, fields)
    return await _respond(answer, body.stream)


def _asks_for_images(body: ChatBody, fields: Fields, catalog: Catalog) -> bool:
    if "modalities" in fields or not (painter := catalog.first_able(body.model, DRAW)):
        return "image" in body.modalities
    has_drawing_fields = any(name in fields for name in ONLY_FOR_DRAWING)
    return has_drawing_fields or is_omni(painter, fields) or not catalog.first_able(body.model, CHAT)


async def _respond(answer: text.TextAnswer, is_stream: bool, shows_thought: bool = False) -> Response:
    headers = {"x-tools-offered": "false"} if answer.omits_tools else {}
    if is_stream:
        return EventStream(_split_thoughts(answer.replies, shows_thought) if answer.thinks else answer.replies, headers)
    async with aclosing(answer.replies):  # once the one reply is here, what becomes of its replica does not matter
        reply = await anext(answer.replies)
    reply = _split_thought(reply, shows_thought) if answer.thinks else reply
    return Response(reply, headers=headers, media_type="application/json")


def _split_thought(reply: str, is_shown: bool) -> str:
    """Moves the thought of each choice from its `content` to its `reasoning`."""
    completion = json.loads(reply)
    for message in (choice["message"] for choice in completion["choices"]):
        thought, message["content"] = ThoughtSplitter().feed(message["content"] or "", is_last=True)
        message["reasoning"] = thought if thought and is_shown else None
    return json.dumps(completion)


async def _split_thoughts(events: AsyncGenerator[str, None], is_shown: bool) -> AsyncGenerator[str, None]:
    splitters: defaultdict[int, ThoughtSplitter] = defaultdict(ThoughtSplitter)

    def split(sent: str) -> str:
        if sent == DONE:
            return sent
        chunk = json.loads(sent.removeprefix("data: "))
        for choice in chunk.get("choices", ()):
            delta, is_last = choice["delta"], choice.get("finish_reason") is not None
            thought, delta["content"] = splitters[choice["index"]].feed(delta.get("content") or "", is_last)
            if thought and is_shown:
                delta["reasoning"] = thought
        return event(chunk)

    async with aclosing(events):
        async for several in events:
            yield "".join(split(f"{sent}\n\n") for sent in several.removesuffix("\n\n").split("\n\n"))
