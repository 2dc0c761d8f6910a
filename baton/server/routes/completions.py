"""`/v1/completions`: a text continued as it is, without a chat template."""

from fastapi import APIRouter, Request, Response

from baton.server.pipelines.catalog import CHAT, Served, text_work
from baton.server.pipelines.context import ThisVisit
from baton.server.routes.streams import EventStream, only
from baton.server.schemas import CompletionBody, documented
from baton.server.unread import IN_COMPLETIONS, refuse_unread
from baton.validation import parse_fields

router = APIRouter(prefix="/v1", tags=["chat"])

KEY_LENGTH = 1024  # prompts that agree so far go to one replica


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def complete_text(request: Request, catalog: Served, visit: ThisVisit) -> Response:
    """Continues one or several prompts."""
    fields = await catalog.read(request)
    body = parse_fields(CompletionBody, fields)
    refuse_unread(fields, IN_COMPLETIONS)
    model = catalog.choose(body.model, CHAT)
    is_many = isinstance(body.prompt, list) and any(isinstance(one, str | list) for one in body.prompt)
    prompts = [one for one in (body.prompt or () if is_many else [body.prompt]) if isinstance(one, str | list)]
    visit.check("prompt", characters := sum(map(len, prompts)), "prompt_characters")
    visit.check_options(fields)
    visit.check("n", choices := body.n * max(1, len(prompts)), "choices")
    visit.enter(model, "ar")
    visit.weigh(text_work(model, characters, choices, body.max_tokens))
    key = ascii([one[:KEY_LENGTH] for one in prompts[:1]])
    replies = visit.stream("ar", "complete", lambda: body.for_engine(fields, model.name, visit.salt), key)
    if body.stream:
        return EventStream(visit.tokens(replies))
    return Response(await only(replies), media_type="application/json")
