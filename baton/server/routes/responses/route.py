"""Answers a request for a response: with a chat's answer, or with a drawing if it has the tool for that."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from baton.errors import BadRequest, renaming_fields
from baton.server.errors import describe
from baton.server.pipelines import conversation
from baton.server.pipelines.catalog import CHAT, DRAW, EDIT, READ_MEDIA, Catalog, engine_facts
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.deltas import ChatStream, Usage, begin_chat
from baton.server.pipelines.drawing import DrawingPipeline
from baton.server.pipelines.hearing import transcribe_recordings
from baton.server.routes.aliases import under_alias
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.routes.items import reasoning_fields
from baton.server.routes.responses.body import ImageChoice, ImageTool, ResponsesBody
from baton.server.routes.responses.events import Event, ResponseBuilder
from baton.server.routes.streams import EventStream, event, tools_header
from baton.server.schemas import ChatBody, Fields, documented
from baton.server.unread import IN_RESPONSES, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["responses"])

OWN_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
}
Events = AsyncGenerator[Event, None]


@router.post("/responses", openapi_extra=documented(ResponsesBody))
async def create_response(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Answers with text, reasoning and function calls, or with an image."""
    refuse_unread(fields, IN_RESPONSES, files=())
    request.check("input", conversation.count_parts(fields.get("input")), "message_parts")
    body, headers = parse_fields(ResponsesBody, fields), {}
    with renaming_fields(OWN_NAMES):
        if tool := _tool_to_draw_with(body, catalog):
            drawing = await _plan_drawing(request, catalog, body, tool)
            builder = ResponseBuilder(body, drawing.model.name)
            events = _drawn(builder, drawing, tool.partial_images if body.stream else 0)
        else:
            name, chat = await _begin_chat(request, catalog, body)
            builder, headers = ResponseBuilder(body, name), tools_header(chat.omits_tools or bool(body.image_tool))
            events = _written(builder, chat)
    if body.stream:
        return EventStream(_numbered(builder, events), headers)
    async with aclosing(events):
        async for _ in events:
            pass
    return JSONResponse(builder.response | {"timings": request.timings()}, headers=headers)


def _tool_to_draw_with(body: ResponsesBody, catalog: Catalog) -> ImageTool | None:
    """The request's tool for images, if the answer is to be one. A model that can only draw needs none.

    No model chooses whether to draw. With `auto` it is done, unless the model cannot or may call a function.
    """
    tool, writer, painter = body.image_tool, catalog.first_able(body.model, CHAT), catalog.first_able(body.model, DRAW)
    if isinstance(body.tool_choice, ImageChoice) and not tool:
        raise BadRequest("tool_choice: there is no image_generation among the tools", "tool_choice")
    if not writer:
        return tool or (ImageTool(type="image_generation") if painter else None)
    if tool and body.tool_choice == "auto":
        may_call = body.functions and engine_facts(writer).chooses_tools
        return tool if (painter or tool.model) and not may_call else None
    return tool


async def _as_chat(request: RequestContext, catalog: Catalog, fields: Fields, draws: bool) -> ChatBody:
    chat = parse_fields(ChatBody, fields)
    request.check("input", conversation.count_characters(chat.messages), "prompt_characters")
    await transcribe_recordings(request, catalog, chat, draws)
    return chat


async def _begin_chat(request: RequestContext, catalog: Catalog, body: ResponsesBody) -> tuple[str, ChatStream]:
    fields = body.chat_fields()
    chat = await _as_chat(request, catalog, fields, draws=False)
    model = catalog.choose(body.model, READ_MEDIA if conversation.has_media(chat.messages) else CHAT)
    fields |= reasoning_fields(body.reasoning, body.model, model)
    return model.name, await begin_chat(request, model, chat, fields, forgets=body.truncation == "auto")


async def _plan_drawing(
    request: RequestContext, catalog: Catalog, body: ResponsesBody, tool: ImageTool
) -> DrawingPipeline:
    """A drawing by the tool's model, or else by the request's or, if that cannot draw, by the first that can."""
    name = tool.model or (body.model if catalog.first_able(body.model, DRAW) else None)
    own = {**(tool.model_extra or {}), "model": name, "mask": (tool.input_image_mask or {}).get("image_url")}
    if tool.input_image_mask and not own["mask"]:
        raise BadRequest("tools: input_image_mask needs an image_url, since this server stores no files", "tools")
    fields = {key: value for key, value in {**body.common_fields(), **own}.items() if value is not None}
    fields = dict(under_alias(catalog, fields)) | {"n": 1}
    messages = (await _as_chat(request, catalog, fields, draws=True)).messages
    if tool.action == "generate":
        messages = [message.model_copy(update={"images": None}) for message in messages]
    edits = conversation.has_media(messages)
    if tool.action == "edit" and not edits:
        raise BadRequest("input: the tool's action is edit, and there is no picture to edit", "input")
    return await DrawingPipeline.from_chat(request, catalog.choose(name, EDIT if edits else DRAW), messages, fields)


async def _written(builder: ResponseBuilder, chat: ChatStream) -> Events:
    async with aclosing(chat.deltas()) as deltas:
        for one in builder.begin():
            yield one
        async for delta in deltas:
            for one in builder.add(delta):
                yield one
    for one in builder.end(chat.usage, is_cut_short=chat.finish_reason == "length"):
        yield one


async def _drawn(builder: ResponseBuilder, drawing: DrawingPipeline, previews: int) -> Events:
    details = {
        "action": "edit" if drawing.edits else "generate",
        "background": "opaque",
        "output_format": drawing.body.output_format,
        "quality": drawing.quality,
        "size": str(drawing.size),
        "seed": drawing.seeds[0],
    }
    for one in builder.begin():
        yield one
    for one in builder.begin_image(details):
        yield one
    indices = count()
    async with aclosing(drawing.run(previews)) as images:
        async for image in images:
            if not isinstance(image, str) and image.is_preview:
                yield builder.preview(next(indices), image.base64)
            elif not isinstance(image, str):
                yield builder.end_image(image.base64, drawing.thought or None)
    read, written = drawing.input_tokens, drawing.output_tokens
    for one in builder.end(Usage(read, written, read + written)):
        yield one


async def _numbered(builder: ResponseBuilder, events: Events) -> AsyncGenerator[str, None]:
    numbers = count()

    def worded(one: Event) -> str:
        return event(one | {"sequence_number": next(numbers)}, one["type"])

    try:
        async with aclosing(events):
            async for one in events:
                yield worded(one)
    except Exception as error:
        for one in builder.fail(describe(error)[1]["error"]):
            yield worded(one)
