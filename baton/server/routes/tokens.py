"""`/v1/embeddings`, `/tokenize` and `/detokenize`, as `vllm serve` has them."""

from fastapi import APIRouter, Response

from baton.server.pipelines import tokens
from baton.server.pipelines.catalog import EMBED, TOKENIZE
from baton.server.routes.dependencies import BodyFields, Served, ThisRequest
from baton.server.schemas import DetokenizeBody, EmbeddingBody, TokenizeBody, documented
from baton.server.unread import refuse_unread
from baton.validation import parse_fields

router = APIRouter(tags=["embeddings and tokens"])


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
async def embed(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Gives a vector for each input."""
    body = parse_fields(EmbeddingBody, fields)
    refuse_unread(fields, {}, files=())
    return _json(await tokens.embed(request, catalog.choose(body.model, EMBED), body, fields))


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Gives the tokens of a text, or those that a chat's messages would make."""
    body = parse_fields(TokenizeBody, fields)
    return _json(await tokens.tokenize(request, catalog.choose(body.model, TOKENIZE), body, fields))


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(fields: BodyFields, catalog: Served, request: ThisRequest) -> Response:
    """Gives the text of some tokens."""
    body = parse_fields(DetokenizeBody, fields)
    return _json(await tokens.detokenize(request, catalog.choose(body.model, TOKENIZE), body))


def _json(reply: str) -> Response:
    return Response(reply, media_type="application/json")
