"""`/v1/chat/completions`, and `/v1/completions`, which continues a text without a chat template."""

from contextlib import aclosing

from fastapi import APIRouter, Response

from baton.errors import BadRequest
from baton.server.pipelines import conversation, text
from baton.server.pipelines.catalog import CHAT, DRAW, EDIT, READ_MEDIA, Catalog
from baton.server.pipelines.drawing import DrawingPipeline
from baton.server.pipelines.hearing import transcribe_recordings
from baton.server.routes.chat_audio import answer_aloud, restore_spoken_answers
from baton.server.routes.chat_images import answer_with_images
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.routes.dialect import adopt_dialect, as_omni_reads, is_omni
from baton.server.routes.streams import EventStream, tools_header
from baton.server.schemas import ChatBody, CompletionBody, Fields, documented
from baton.server.unread import IN_CHATS, IN_COMPLETIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

ONLY_FOR_DRAWING = ("height", "width", "num_inference_steps")


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def complete_chat(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Answers in text or aloud, or with images if the request asks for them or the model writes no text."""
    request.check("messages", conversation.count_parts(fields.get("messages")), "message_parts")
    body = parse_fields(ChatBody, fields)
    request.check("messages", conversation.count_characters(body.messages), "prompt_characters")
    refuse_unread(fields, IN_CHATS)
    draws, speaks = _asks_for_images(body, fields, catalog), "audio" in body.modalities
    if draws and speaks:
        raise BadRequest("modalities: an answer is either drawn or spoken", "modalities")
    restore_spoken_answers(body.messages)
    await transcribe_recordings(request, catalog, body, draws)
    has_media = conversation.has_media(body.messages)
    task = (EDIT if has_media else DRAW) if draws else (READ_MEDIA if has_media else CHAT)
    model = adopt_dialect(request, catalog.choose(body.model, task), fields)
    if request.is_omni and (draws or model.family.builds_chat_prompts):
        body.messages = as_omni_reads(body.messages)
    if draws:
        drawing = await DrawingPipeline.from_chat(request, model, body.messages, fields)
        return await answer_with_images(drawing, body, request.is_omni)
    if speaks:
        return await answer_aloud(request, catalog, model, body, fields)
    return await _respond(await text.chat(request, model, body, fields), body.stream)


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


async def _respond(answer: text.TextAnswer, is_stream: bool) -> Response:
    headers = tools_header(answer.omits_tools)
    if is_stream:
        return EventStream(answer.replies, headers)
    async with aclosing(answer.replies):  # once the one reply is here, what becomes of its replica does not matter
        return Response(await anext(answer.replies), headers=headers, media_type="application/json")
