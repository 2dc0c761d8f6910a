"""`/v1/images/generations` and `/v1/images/edits`."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from baton.errors import BadRequest
from baton.models.family import Part, Turn
from baton.server.media.intake import Media, check_count
from baton.server.media.pictures import read_image
from baton.server.pipelines.catalog import DRAW, EDIT, Served
from baton.server.pipelines.context import RequestContext, ThisVisit
from baton.server.pipelines.drawing import DrawingPipeline, EncodedImage
from baton.server.routes.bodies import Fields
from baton.server.routes.streams import KEEP_ALIVE, EventStream, event
from baton.server.schemas import EditBody, GenerationBody, documented
from baton.server.unread import IN_EDITS, IN_GENERATIONS, refuse_unread
from baton.tasks import gather
from baton.validation import parse_fields

router = APIRouter(prefix="/v1/images", tags=["images"])


@router.post("/generations", openapi_extra=documented(GenerationBody))
async def generate_images(request: Request, catalog: Served, visit: ThisVisit) -> Response:
    """Draws images from a prompt."""
    fields = await catalog.read(request)
    body = parse_fields(GenerationBody, fields)
    refuse_unread(fields, IN_GENERATIONS)
    visit.enter(catalog.choose(body.model, DRAW), "diffusion")
    return await _answer(visit, body, [], fields, "image_generation")


@router.post("/edits", openapi_extra=documented(EditBody, "multipart/form-data"))
async def edit_images(request: Request, catalog: Served, media: Media, visit: ThisVisit) -> Response:
    """Draws images from other images and an instruction."""
    fields = await catalog.read(request)
    refuse_unread(fields, IN_EDITS)
    body = parse_fields(EditBody, fields)
    visit.enter(catalog.choose(body.model, EDIT), "diffusion")
    check_count(media.limits, len(body.images), "images")
    images = await gather(read_image(media, source, "image") for source in body.images)
    return await _answer(visit, body, images, fields, "image_edit")


async def _answer(
    visit: RequestContext, body: GenerationBody, images: Sequence[Part], fields: Fields, kind: str
) -> Response:
    if body.stream and body.n > 1:
        raise BadRequest("A stream's events cannot say which image they belong to; use n=1, or no stream", "n")
    visit.check("prompt", len(body.prompt), "image_prompt_characters")
    commission = await DrawingPipeline.of(visit, body, [Turn("user", [*images, body.prompt])], fields)
    if body.stream:
        return EventStream(_events(commission, body.partial_images, kind))
    data = [_image(commission, image) for image in await commission.finish()]
    return JSONResponse({"created": int(time.time()), "data": data, **_common(commission), **_totals(commission)})


async def _events(commission: DrawingPipeline, previews: int, kind: str) -> AsyncGenerator[str, None]:
    yield KEEP_ALIVE
    sent = 0
    async with aclosing(commission.run(previews)) as outputs:
        async for output in outputs:
            if isinstance(output, str):
                continue
            if output.is_preview:
                name, details = f"{kind}.partial_image", {"b64_json": output.base64, "partial_image_index": sent}
            else:
                name, details = f"{kind}.completed", _image(commission, output) | _totals(commission)
            yield event({"type": name, "created_at": int(time.time()), **_common(commission), **details}, name)
            sent += 1


def _image(commission: DrawingPipeline, image: EncodedImage) -> dict[str, Any]:
    thought = {"revised_prompt": commission.thought} if commission.thinks else {}
    return {"b64_json": image.base64, "seed": commission.seeds[image.index], **thought}


def _common(commission: DrawingPipeline) -> dict[str, Any]:
    return {
        "model": commission.model.name,
        "seed": commission.seeds[0],
        "size": str(commission.size),
        "output_format": commission.body.output_format,
        "quality": commission.quality,
        "background": "opaque",
    }


def _totals(commission: DrawingPipeline) -> dict[str, Any]:
    return {"usage": _usage(commission), "timings": commission.timings.fields}


def _usage(commission: DrawingPipeline) -> dict[str, Any]:
    image_tokens = sum(item.length for item in commission.plan.inputs.items)
    return {
        "input_tokens": commission.input_tokens,
        "output_tokens": commission.output_tokens,
        "total_tokens": commission.input_tokens + commission.output_tokens,
        "input_tokens_details": {"text_tokens": commission.input_tokens - image_tokens, "image_tokens": image_tokens},
    }
