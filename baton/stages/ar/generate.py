"""Streams the tokens of a thought or a grid out of the engine."""

import asyncio
import math
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import ApiError, BadRequest
from baton.models.ar.inputs import engine_input
from baton.models.family import IS_GUIDE, PAIR_KEY, Generation
from baton.models.prompt import Prompt
from baton.stages.ar.client import Tokens
from baton.tasks import gather


async def generate(engine: AsyncLLM, generation: Generation) -> AsyncGenerator[Tokens, None]:
    """Yields a generation's tokens: a text as it is written, and anything else whole."""
    if generation.guide:
        for tokens in await _guided(engine, generation, generation.guide):
            yield tokens
        return
    async with aclosing(_tokens(engine, generation, generation.prompt, {})) as written:
        async for tokens in written:
            yield tokens


def engine_seed(seed: int) -> int:
    """The seed for vLLM, which takes -1 for none. Its stand-in agrees in the low 32 bits, which a CPU reads."""
    return 2**63 - 1 if seed == -1 else seed


async def _guided(engine: AsyncLLM, generation: Generation, guide: Prompt) -> list[Tokens]:
    """Runs a generation beside its guide. Each waits for the other, so the failure of either must end both."""
    _check_room(engine, generation, guide)
    key = uuid.uuid4().hex

    async def whole(prompt: Prompt, is_guide: bool) -> list[Tokens]:
        async with aclosing(_tokens(engine, generation, prompt, {PAIR_KEY: key, IS_GUIDE: is_guide})) as written:
            return [tokens async for tokens in written]

    return (await gather([whole(generation.prompt, False), whole(guide, True)]))[0]


async def _tokens(
    engine: AsyncLLM, generation: Generation, prompt: Prompt, pair: dict[str, Any]
) -> AsyncGenerator[Tokens, None]:
    parameters = SamplingParams(
        **generation.sampling,
        max_tokens=generation.max_tokens,
        seed=engine_seed(generation.seed),
        detokenize=generation.is_text,
        skip_special_tokens=False,
        spaces_between_special_tokens=False,
        output_kind=RequestOutputKind.DELTA if generation.is_text else RequestOutputKind.FINAL_ONLY,
        extra_args={**generation.options, **pair},
    )
    inputs = await asyncio.to_thread(engine_input, prompt)
    async with aclosing(engine.generate(inputs, parameters, uuid.uuid4().hex)) as outputs:
        async for output in outputs:
            [written] = output.outputs
            has_stopped = written.finish_reason == "stop"
            if written.finish_reason not in (None, "length") and not (generation.is_text and has_stopped):
                raise ApiError("The engine ended this request before its last token.")
            yield Tokens(tuple(written.token_ids[:-1] if has_stopped else written.token_ids), written.text)


def _check_room(engine: AsyncLLM, generation: Generation, guide: Prompt) -> None:
    """Refuses two sequences that do not fit in the engine together, since each would wait for the other for ever."""
    cache, scheduler = engine.vllm_config.cache_config, engine.vllm_config.scheduler_config
    lengths = [len(prompt) + generation.max_tokens for prompt in (generation.prompt, guide)]
    blocks = sum(math.ceil(length / cache.block_size) for length in lengths)
    if blocks >= cache.num_gpu_blocks or scheduler.max_num_seqs < 2:
        raise BadRequest(
            f"Guidance needs two sequences at once, of {blocks * cache.block_size:,} tokens together, and this "
            "server's engine has no room for that. Ask for fewer tokens, or for no guidance",
            code="context_length_exceeded",
        )
