"""`/v1/completions`: a text continued as it is, without a chat template."""

from fastapi import APIRouter, Request, Response

from baton.server.catalog import CHAT, Served
from baton.server.schemas import CompletionBody, documented
from baton.server.streams import EventStream
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

KEY_LENGTH = 1024  # prompts that agree so far go to one replica


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def complete_text(request: Request, catalog: Served) -> Response:
    """Continues one or several prompts."""
    fields = await catalog.read(request)
    body = parse_fields(CompletionBody, fields)
    model = catalog.choose(body.model, CHAT)
    replies = model.stages["ar"].stream(
        "complete", body.for_engine(fields, model.name), key=str(body.prompt)[:KEY_LENGTH]
    )
    if body.stream:
        return EventStream(replies)
    [reply] = [reply async for reply in replies]
    return Response(reply, media_type="application/json")
