"""`/v1/images/generations` and `/v1/images/edits`."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import pybase64
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from baton.errors import BadRequest, NotFound
from baton.server.media.links import LIFE_SECONDS
from baton.server.pipelines.catalog import DRAW, EDIT
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.drawing import DrawingPipeline, EncodedImage
from baton.server.pipelines.text_stream import DONE
from baton.server.routes.dependencies import BodyFields, Linker, Served, ThisRequest
from baton.server.routes.dialect import adopt_dialect
from baton.server.routes.streams import KEEP_ALIVE, EventStream, event
from baton.server.schemas import EditBody, GenerationBody, documented
from baton.server.unread import IN_EDITS, IN_GENERATIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/images", tags=["images"])

FILE_PIXEL_BYTES, HEADER_BYTES = 4, 2048  # more than any of the formats takes


@router.post("/generations", openapi_extra=documented(GenerationBody))
async def generate_images(fields: BodyFields, catalog: Served, request: ThisRequest, link_to: Linker) -> Response:
    """Draws images from a prompt."""
    body = parse_fields(GenerationBody, fields)
    refuse_unread(fields, IN_GENERATIONS)
    model = adopt_dialect(request, catalog.choose(body.model, DRAW), fields)
    drawing = await DrawingPipeline.from_prompt(request, model, body, fields)
    return await _respond(request, drawing, body, "image_generation", link_to)


@router.post("/edits", openapi_extra=documented(EditBody, "multipart/form-data"))
async def edit_images(fields: BodyFields, catalog: Served, request: ThisRequest, link_to: Linker) -> Response:
    """Draws images from other images and an instruction."""
    refuse_unread(fields, IN_EDITS)
    body = parse_fields(EditBody, fields)
    model = adopt_dialect(request, catalog.choose(body.model, EDIT), fields)
    drawing = await DrawingPipeline.from_prompt(request, model, body, fields)
    return await _respond(request, drawing, body, "image_edit", link_to)


@router.head("/files/{name}", include_in_schema=False)
@router.get("/files/{name}", response_class=Response)
async def follow_link(name: str, request: ThisRequest) -> Response:
    """The image behind a link. It needs no key."""
    if not (content := await request.links.find(name)):
        raise NotFound("There is no such image. A link lasts for an hour, or until its server stops.")
    headers = {"cache-control": f"private, max-age={LIFE_SECONDS}", "x-content-type-options": "nosniff"}
    return Response(content, headers=headers, media_type=f"image/{name.rpartition('.')[2]}")


async def _respond(
    request: RequestContext, drawing: DrawingPipeline, body: GenerationBody, kind: str, link_to: Callable[[str], str]
) -> Response:
    is_omni = request.is_omni
    if body.stream and body.response_format == "url":
        raise BadRequest(
            "response_format: a stream's events hold the images themselves; leave it out", "response_format"
        )
    if body.stream and body.n > 1:
        raise BadRequest("A stream's events cannot say which image they belong to; use n=1, or no stream", "n")
    if body.response_format == "file":
        return await _file(drawing, body)
    if body.stream and is_omni and kind == "image_edit":
        return EventStream(_omni_events(drawing))
    if body.stream:
        return EventStream(_events(drawing, body.partial_images, kind))
    if body.response_format == "url":
        data = await _behind_links(request, drawing, link_to)
    else:
        data = [_image(drawing, image) for image in await drawing.finish()]
    answer = {"created": int(time.time()), "data": data, **_common(drawing), **_totals(drawing)}
    if is_omni:
        answer |= {"cot_output": drawing.thought or None, "metrics": answer.pop("timings")}
    return JSONResponse(answer)


async def _behind_links(
    request: RequestContext, drawing: DrawingPipeline, link_to: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Draws the images, once the store has room for as much as they could take."""
    largest = FILE_PIXEL_BYTES * drawing.size.width * drawing.size.height + HEADER_BYTES
    with request.links.reserving(drawing.body.n * largest, request.limits.link_bytes):
        data = [_image(drawing, image) for image in await drawing.finish()]
        for entry in data:
            entry["url"] = link_to(
                request.links.keep(pybase64.b64decode(entry.pop("b64_json")), drawing.body.output_format)
            )
    return data


async def _file(drawing: DrawingPipeline, body: GenerationBody) -> Response:
    if body.stream or body.n > 1:
        raise BadRequest("response_format: a file holds one whole image; use n=1 and no stream", "response_format")
    [image] = await drawing.finish()
    headers = {"x-seed": str(drawing.seeds[0])}
    return Response(pybase64.b64decode(image.base64), headers=headers, media_type=f"image/{body.output_format}")


async def _omni_events(drawing: DrawingPipeline) -> AsyncGenerator[str, None]:
    """An edit's thought and image, as vLLM-Omni streams them."""
    head = {"object": "image.edit.chunk", "created": int(time.time()), "model": drawing.model.name}
    yield KEEP_ALIVE
    async with aclosing(drawing.run(shows_thought=True)) as outputs:
        async for output in outputs:
            if isinstance(output, str):
                yield event(head | {"type": "ar_delta", "delta": output, "index": 0})
            else:
                details = {"type": "image", "data": [_image(drawing, output)], "metrics": drawing.timings()}
                yield event(head | _common(drawing) | details)
    yield DONE


async def _events(drawing: DrawingPipeline, previews: int, kind: str) -> AsyncGenerator[str, None]:
    yield KEEP_ALIVE
    sent = 0
    async with aclosing(drawing.run(previews)) as outputs:
        async for output in outputs:
            if isinstance(output, str):
                continue
            if output.is_preview:
                name, details = f"{kind}.partial_image", {"b64_json": output.base64, "partial_image_index": sent}
            else:
                name, details = f"{kind}.completed", _image(drawing, output) | _totals(drawing)
            yield event({"type": name, "created_at": int(time.time()), **_common(drawing), **details}, name)
            sent += 1


def _image(drawing: DrawingPipeline, image: EncodedImage) -> dict[str, Any]:
    thought = {"revised_prompt": drawing.thought} if drawing.thinks else {}
    return {"b64_json": image.base64, "seed": drawing.seeds[image.index], **thought}


def _common(drawing: DrawingPipeline) -> dict[str, Any]:
    return {
        "model": drawing.model.name,
        "seed": drawing.seeds[0],
        "size": str(drawing.size),
        "output_format": drawing.body.output_format,
        "quality": drawing.quality,
        "background": "opaque",
    }


def _totals(drawing: DrawingPipeline) -> dict[str, Any]:
    read, written = drawing.input_tokens, drawing.output_tokens
    of_images = sum(item.length for item in drawing.plan.inputs.items)
    details = {"text_tokens": read - of_images, "image_tokens": of_images}
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return {"usage": usage | {"input_tokens_details": details}, "timings": drawing.timings()}
