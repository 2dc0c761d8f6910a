"""`/v1/chat/completions`. Text answers come from vLLM's serving code in the `ar` stage."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from baton.errors import BadRequest
from baton.server import conversation
from baton.server.bodies import Fields, read_fields
from baton.server.catalog import CHAT, DRAW, EDIT, READ_MEDIA, Served, check_context
from baton.server.chat_images import answer_with_images
from baton.server.drawing import Commission
from baton.server.schemas import ChatBody, DrawBody, documented
from baton.server.streams import DONE, EventStream, event
from baton.server.thought import ThoughtSplitter
from baton.stages.deploy import DeployedModel
from baton.stages.messages import ChatOrder
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

NEED_A_TEMPLATE = (
    "tools",
    "documents",
    "chat_template",
    "continue_final_message",
    "truncate_prompt_tokens",
    "mm_processor_kwargs",
    "echo",
)


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def complete_chat(request: Request, catalog: Served) -> Response:
    """Answers in text, or with images if `modalities` asks for them."""
    fields = await read_fields(request)
    body = parse_fields(ChatBody, fields)
    if fields.get("lora"):
        raise BadRequest("lora is not supported", "lora")
    if "image" in body.modalities:
        model = catalog.choose(body.model, EDIT if conversation.has_media(body.messages) else DRAW)
        drawing = parse_fields(DrawBody, fields)
        turns = await asyncio.to_thread(conversation.read_turns, body.messages)
        return await answer_with_images(await Commission.of(model, drawing, turns, fields), body)
    model = catalog.choose(body.model, READ_MEDIA if conversation.has_media(body.messages) else CHAT)
    fields |= {"model": model.name, "stream": body.stream}
    if not body.stream:
        fields.pop("stream_options", None)
    if model.family.builds_chat_prompts:
        order, thinks = await asyncio.to_thread(_order_with_prompt, model, body, fields)
    else:
        order, thinks = ChatOrder(fields | {"messages": conversation.for_template(body.messages)}), False
    replies = model.stages["ar"].stream("chat", order)
    if body.stream:
        return EventStream(_split_thoughts(replies) if thinks else replies)
    [reply] = [reply async for reply in replies]
    return Response(_split_thought(reply) if thinks else reply, media_type="application/json")


def _order_with_prompt(model: DeployedModel, body: ChatBody, fields: Fields) -> tuple[ChatOrder, bool]:
    for name in NEED_A_TEMPLATE:
        if fields.get(name):
            raise BadRequest(f"This model cannot honour {name}", name)
    plan = model.family.plan_chat(conversation.read_turns(body.messages), fields)
    what = "The prompt and max_tokens need" if body.max_tokens else "The prompt and an answer need at least"
    check_context(model, len(plan.prompt) + (body.max_tokens or 1), what)
    unread = [{"role": "user", "content": ""}]
    return ChatOrder({**plan.defaults, **fields, "messages": unread}, plan.prompt), plan.thinks


def _split_thought(reply: str) -> str:
    completion = json.loads(reply)
    for message in (choice["message"] for choice in completion["choices"]):
        thought, message["content"] = ThoughtSplitter().feed(message["content"] or "", is_last=True)
        message["reasoning"] = thought or None
    return json.dumps(completion)


async def _split_thoughts(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    splitters: defaultdict[int, ThoughtSplitter] = defaultdict(ThoughtSplitter)
    async with aclosing(events):
        async for text in events:
            if text == DONE:
                yield text
                continue
            chunk = json.loads(text.removeprefix("data: "))
            for choice in chunk.get("choices", ()):
                delta, is_last = choice["delta"], choice.get("finish_reason") is not None
                thought, delta["content"] = splitters[choice["index"]].feed(delta.get("content") or "", is_last)
                delta |= {"reasoning": thought} if thought else {}
            yield event(chunk)
