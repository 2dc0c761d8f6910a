"""The way of a request for text. vLLM's serving code in the `ar` stage words the answer."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.models.family import ChatPlan
from baton.server.pipelines import conversation
from baton.server.pipelines.catalog import check_context, engine_facts
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.length import check_length
from baton.server.pipelines.text_stream import relay_text
from baton.server.pipelines.thought import with_thoughts_apart
from baton.server.schemas import ChatBody, CompletionBody, Fields, Message, TextBody
from baton.stages.ar.client import ArClient, ChatOrder

USUAL_ANSWER = 1024  # tokens
KEY_LENGTH = 1024  # prompts that agree so far go to one replica
PROMPTS = ("messages", "prompt", "prompt_embeds", "input")
NOT_FOR_THE_ENGINE = ("audio", "modalities")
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


@dataclass(frozen=True)
class TextAnswer:
    replies: AsyncGenerator[str, None]  # OpenAI's response as one JSON text, or the events of its stream
    omits_tools: bool = False  # the request had tools, and the model was not shown them


async def chat(request: RequestContext, model: DeployedModel, body: ChatBody, fields: Fields) -> TextAnswer:
    fields = {name: value for name, value in fields.items() if name not in NOT_FOR_THE_ENGINE}
    characters = conversation.count_characters(body.messages)
    ar = await admit_text(request, model, fields, characters, answers=body.n, max_tokens=body.max_tokens)
    if not fields.get("truncate_prompt_tokens"):
        await check_length(request, model, conversation.texts_of(body.messages), "messages")
    fields = body.for_engine(fields, model.name, request.salt)
    facts, omits_tools = engine_facts(model), False
    if fields.get("tool_choice", "auto") == "auto" and not (fields.get("tools") and facts.chooses_tools):
        omits_tools = bool(fields.get("tools"))
        fields = {name: value for name, value in fields.items() if name not in ("tools", "tool_choice")}
    if model.family.builds_chat_prompts:
        plan = await _plan_chat(request, model, body, fields)
        unread = [{"role": "user", "content": ""}]
        order, thinks = ChatOrder({**plan.defaults, **fields, "messages": unread}, plan.prompt), plan.thinks
    else:
        messages = await messages_for_template(request, model, body.messages)
        order, thinks = ChatOrder({**fields, "messages": messages}), False
    key = await _routing_key(body, order)
    replies = relay_text(
        request, lambda written: ar.chat(order, key, written), body.stream, _can_resume(model, body, fields)
    )
    return TextAnswer(
        with_thoughts_apart(replies, body.stream, body.include_reasoning) if thinks else replies, omits_tools
    )


async def messages_for_template(
    request: RequestContext, model: DeployedModel, messages: Sequence[Message]
) -> list[dict[str, object]]:
    history = [conversation.tidied(message, engine_facts(model).shows_tool_calls) for message in messages]
    return await conversation.for_template(history, request.media, model.family)


async def complete(request: RequestContext, model: DeployedModel, body: CompletionBody, fields: Fields) -> TextAnswer:
    prompts = body.prompts
    characters = sum(map(len, prompts))
    request.check("prompt", characters, "prompt_characters")
    count = body.n * max(1, len(prompts))
    ar = await admit_text(request, model, fields, characters, count, count, body.max_tokens)
    for prompt in prompts:
        if isinstance(prompt, str) and not fields.get("truncate_prompt_tokens"):
            await check_length(request, model, [prompt], "prompt")
    key, asked = ascii([one[:KEY_LENGTH] for one in prompts[:1]]), body.for_engine(fields, model.name, request.salt)
    resumes = (
        len(prompts) == 1
        and not (fields.get("echo") or fields.get("prompt_embeds"))
        and _can_resume(model, body, fields)
    )
    return TextAnswer(relay_text(request, lambda written: ar.complete(asked, key, written), body.stream, resumes))


def _can_resume(model: DeployedModel, body: TextBody, fields: Fields) -> bool:
    """Whether the answer is a stream of one sequence, with which another replica could go on."""
    is_plain = "prompt_logprobs" not in fields and not fields.get("use_beam_search")
    return body.stream and body.n == 1 and is_plain and engine_facts(model).resumes


async def admit_text(
    request: RequestContext,
    model: DeployedModel,
    fields: Fields,
    characters: int,
    prompts: int = 1,
    answers: int = 0,
    max_tokens: int | None = None,
) -> ArClient:
    """Checks a request's limits, and queues its work: in tokens, roughly, and none past the context."""
    # vLLM reads the options on the loop that also answers for its replica's health.
    sizes = {name: len(str(value)) for name, value in fields.items() if name not in PROMPTS}
    request.check(max(sizes, key=sizes.__getitem__, default=""), sum(sizes.values()), "option_characters")
    request.check("n", answers, "choices")
    ar, context = model.client(ArClient), engine_facts(model).context_limit or USUAL_ANSWER
    read, written = min(characters // 4, prompts * context), answers * min(max_tokens or USUAL_ANSWER, context)
    request.admit(model, ar)
    await request.add_work(model, ar, read + written)
    return ar


async def _plan_chat(request: RequestContext, model: DeployedModel, body: ChatBody, fields: Fields) -> ChatPlan:
    """Has the family build the prompt, and refuses the fields that only a chat template could honour."""
    refused = [name for name in NEED_A_TEMPLATE if fields.get(name)]
    if not fields.get("add_generation_prompt", True):
        refused.append("add_generation_prompt")
    if "thinking_token_budget" in fields:
        refused.append("thinking_token_budget")
    if refused:
        raise BadRequest(f"This model cannot honour {refused[0]}", refused[0])
    turns = await conversation.read_turns(body.messages, request.media, model.family)
    plan = await asyncio.to_thread(model.family.plan_chat, turns, fields)
    has_format = fields.get("response_format") not in (None, {"type": "text"})
    if plan.thinks and (has_format or fields.get("tool_choice") not in (None, "none", "auto")):
        raise BadRequest("This model cannot reason before an answer whose form is fixed by response_format or a tool")
    what = "The prompt and max_tokens need" if body.max_tokens else "The prompt and an answer need at least"
    check_context(model, len(plan.prompt) + (body.max_tokens or 1), what)
    return plan


async def _routing_key(body: ChatBody, order: ChatOrder) -> str:
    if order.prompt and order.prompt.items:
        return order.prompt.key
    if conversation.has_media(body.messages):
        return await asyncio.to_thread(conversation.routing_key, body.messages)
    return conversation.routing_key(body.messages)
