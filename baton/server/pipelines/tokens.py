"""The way of a request for embeddings, or for a text's tokens. vLLM's serving code words the answers."""

import asyncio
import json

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.server.pipelines import conversation
from baton.server.pipelines.catalog import engine_facts, is_openais_name
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.length import check_length
from baton.server.pipelines.text import admit_text, messages_for_template
from baton.server.schemas import DetokenizeBody, EmbeddingBody, Fields, Message, TextBody, TokenizeBody
from baton.validation import parse_fields


async def embed(request: RequestContext, model: DeployedModel, body: EmbeddingBody, fields: Fields) -> str:
    _check_one_of("input", body.input, body.messages)
    _check_inputs(request, model, body)
    characters = sum(map(len, body.inputs)) + conversation.count_characters(body.messages or [])
    request.check("input", characters, "prompt_characters")
    ar = await admit_text(request, model, fields, characters, prompts=len(body.inputs) or 1)
    for text in body.inputs:
        if isinstance(text, str) and not fields.get("truncate_prompt_tokens"):
            await check_length(request, model, [text], "input")
    asked = await _for_engine(request, model, fields, body.messages)
    answer = await request.answer_of(lambda: ar.embed(asked))
    request.usage["input_tokens"] += answer.input_tokens
    return answer.reply


async def tokenize(request: RequestContext, model: DeployedModel, body: TokenizeBody, fields: Fields) -> str:
    _check_one_of("prompt", body.prompt, body.messages)
    characters = len(body.prompt or "") + conversation.count_characters(body.messages or [])
    request.check("messages" if body.messages else "prompt", characters, "prompt_characters")
    ar = await admit_text(request, model, fields, characters)
    if not (body.messages and model.family.builds_chat_prompts):
        asked = await _for_engine(request, model, fields, body.messages)
        return (await request.answer_of(lambda: ar.tokenize(asked))).reply
    if fields.get("return_token_strs"):
        raise BadRequest("return_token_strs: this model can give those only for a prompt", "return_token_strs")
    turns = await conversation.read_turns(body.messages, request.media, model.family)
    tokens = (await asyncio.to_thread(model.family.plan_chat, turns, fields)).prompt.token_ids
    limit = engine_facts(model).context_limit
    return json.dumps({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None})


async def detokenize(request: RequestContext, model: DeployedModel, body: DetokenizeBody) -> str:
    ar = await admit_text(request, model, {}, len(body.tokens))
    return (await request.answer_of(lambda: ar.detokenize({"model": model.name, "tokens": body.tokens}))).reply


def _check_one_of(name: str, given: object, messages: list[Message] | None) -> None:
    if (given is None) == (messages is None):
        raise BadRequest(f"{name}: send either this or messages", name)


def _check_inputs(request: RequestContext, model: DeployedModel, body: EmbeddingBody) -> None:
    request.check("input", len(body.inputs), "embedding_inputs")
    if body.input is not None and not all(body.inputs):
        raise BadRequest("input: there is nothing to embed in an empty one", "input")
    if is_openais_name(body.model, model.all_names) and not all(isinstance(one, str) for one in body.inputs):
        raise BadRequest(
            f"input: tokens for {body.model} would mean other words to {model.name}. Send text; "
            "in LangChain, set check_embedding_ctx_length=False",
            "input",
        )


async def _for_engine(
    request: RequestContext, model: DeployedModel, fields: Fields, messages: list[Message] | None
) -> dict[str, object]:
    asked = parse_fields(TextBody, fields).for_engine(fields, model.name, request.salt)
    if messages:
        request.check("messages", conversation.count_parts(fields["messages"]), "message_parts")
        asked["messages"] = await messages_for_template(request, model, messages)
    return asked
