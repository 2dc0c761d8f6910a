"""`/v1/images/generations` and `/v1/images/edits`."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from baton.errors import BadRequest
from baton.server.pipelines.catalog import DRAW, EDIT
from baton.server.pipelines.drawing import DrawingPipeline, EncodedImage
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.routes.streams import KEEP_ALIVE, EventStream, event
from baton.server.schemas import EditBody, GenerationBody, documented
from baton.server.unread import IN_EDITS, IN_GENERATIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/images", tags=["images"])


@router.post("/generations", openapi_extra=documented(GenerationBody))
async def generate_images(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Draws images from a prompt."""
    body = parse_fields(GenerationBody, fields)
    refuse_unread(fields, IN_GENERATIONS)
    drawing = await DrawingPipeline.from_prompt(request, catalog.choose(body.model, DRAW), body, fields)
    return await _respond(drawing, body, "image_generation")


@router.post("/edits", openapi_extra=documented(EditBody, "multipart/form-data"))
async def edit_images(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Draws images from other images and an instruction."""
    refuse_unread(fields, IN_EDITS)
    body = parse_fields(EditBody, fields)
    drawing = await DrawingPipeline.from_prompt(request, catalog.choose(body.model, EDIT), body, fields)
    return await _respond(drawing, body, "image_edit")


async def _respond(drawing: DrawingPipeline, body: GenerationBody, kind: str) -> Response:
    if body.stream and body.n > 1:
        raise BadRequest("A stream's events cannot say which image they belong to; use n=1, or no stream", "n")
    if body.stream:
        return EventStream(_events(drawing, body.partial_images, kind))
    data = [_image(drawing, image) for image in await drawing.finish()]
    return JSONResponse({"created": int(time.time()), "data": data, **_common(drawing), **_totals(drawing)})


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
