"""`/v1/chat/completions`. Text answers come from vLLM's serving code in the `ar` stage."""

import asyncio

from fastapi import APIRouter, Request, Response

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.server.media.intake import Media, MediaReader
from baton.server.pipelines import conversation
from baton.server.pipelines.catalog import CHAT, DRAW, EDIT, READ_MEDIA, Served, check_context, text_work
from baton.server.pipelines.context import RequestContext, ThisVisit
from baton.server.pipelines.drawing import DrawingPipeline
from baton.server.pipelines.thought import split_thought, split_thoughts
from baton.server.routes.bodies import Fields
from baton.server.routes.chat_images import answer_with_images
from baton.server.routes.streams import EventStream, only
from baton.server.schemas import ChatBody, DrawBody, documented
from baton.server.unread import IN_CHATS, refuse_unread
from baton.stages.messages import ChatOrder
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

NEED_A_TEMPLATE = (
    "documents",
    "chat_template",
    "continue_final_message",
    "truncate_prompt_tokens",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "add_special_tokens",
    "return_prompt_text",
    "echo",
)


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def complete_chat(request: Request, catalog: Served, media: Media, visit: ThisVisit) -> Response:
    """Answers in text, or with images if `modalities` asks for them or the model writes no text."""
    fields = await catalog.read(request)
    visit.check("messages", conversation.count_parts(fields.get("messages")), "message_parts")
    body = parse_fields(ChatBody, fields)
    visit.check("messages", characters := conversation.characters(body.messages), "prompt_characters")
    refuse_unread(fields, IN_CHATS)
    if "image" in body.modalities or ("modalities" not in fields and catalog.only_draws(body.model)):
        model = catalog.choose(body.model, EDIT if conversation.has_media(body.messages) else DRAW)
        visit.enter(model, "diffusion")
        return await answer_with_images(await _commission(visit, body, fields, media), body)
    model = catalog.choose(body.model, READ_MEDIA if conversation.has_media(body.messages) else CHAT)
    visit.check_options(fields)
    visit.check("n", body.n, "choices")
    visit.enter(model, "ar")
    visit.weigh(text_work(model, characters, body.n, body.max_tokens))
    fields = body.for_engine(fields, model.name, visit.salt)
    if model.family.builds_chat_prompts:
        order, thinks = await _order_with_prompt(model, body, fields, media)
    else:
        messages = await conversation.for_template(body.messages, media, model.family.reads_video_as_shown)
        order, thinks = ChatOrder(fields | {"messages": messages}), False
    key = await _key(body, order)
    replies = visit.stream("ar", "chat", lambda: order, key)
    if body.stream:
        return EventStream(visit.tokens(split_thoughts(replies, body.include_reasoning) if thinks else replies))
    reply = await only(replies)
    return Response(split_thought(reply, body.include_reasoning) if thinks else reply, media_type="application/json")


async def _commission(visit: RequestContext, body: ChatBody, fields: Fields, media: MediaReader) -> DrawingPipeline:
    """A drawing from the chat's newest turns with pictures: as many as the model can use and its context holds."""
    drawing = parse_fields(DrawBody, fields)
    messages = conversation.with_newest_pictures(body.messages, visit.model.family.picture_turns)
    turns = await conversation.read_turns(messages, media)
    while True:
        try:
            return await DrawingPipeline.of(visit, drawing, turns, fields)
        except BadRequest as error:
            fewer = conversation.without_oldest_pictures(turns)
            if error.code != "context_length_exceeded" or len(fewer) == len(turns):
                raise
            turns = fewer


async def _key(body: ChatBody, order: ChatOrder) -> str:
    if order.prompt and order.prompt.items:
        return order.prompt.key
    if conversation.has_media(body.messages):
        return await asyncio.to_thread(conversation.key, body.messages)
    return conversation.key(body.messages)


async def _order_with_prompt(
    model: DeployedModel, body: ChatBody, fields: Fields, media: MediaReader
) -> tuple[ChatOrder, bool]:
    for name in (*NEED_A_TEMPLATE, "add_generation_prompt"):
        if name in fields and bool(fields[name]) == (name in NEED_A_TEMPLATE):
            raise BadRequest(f"This model cannot honour {name}", name)
    if "thinking_token_budget" in fields:
        raise BadRequest("This model cannot honour thinking_token_budget", "thinking_token_budget")
    plan = await asyncio.to_thread(model.family.plan_chat, await conversation.read_turns(body.messages, media), fields)
    is_free = fields.get("response_format") in (None, {"type": "text"}) and fields.get("tool_choice") in (
        None,
        "none",
        "auto",
    )
    if plan.thinks and not is_free:
        raise BadRequest("This model cannot reason before an answer whose form is fixed by response_format or a tool")
    what = "The prompt and max_tokens need" if body.max_tokens else "The prompt and an answer need at least"
    check_context(model, len(plan.prompt) + (body.max_tokens or 1), what)
    unread = [{"role": "user", "content": ""}]
    return ChatOrder({**plan.defaults, **fields, "messages": unread}, plan.prompt), plan.thinks
