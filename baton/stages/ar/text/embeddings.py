"""Embeddings, through vLLM's own serving code."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.pooling.embed.protocol import EmbeddingChatRequest, EmbeddingCompletionRequest
from vllm.entrypoints.pooling.embed.serving import ServingEmbedding
from vllm.renderers.chat_utils import ChatTemplateConfig, load_chat_template
from vllm.v1.engine.async_llm import AsyncLLM

from baton.stages.ar.client import Text
from baton.stages.ar.config import ChatConfig
from baton.stages.ar.text.attachments import unpacked
from baton.stages.ar.text.protocol import answer_of, parse_request


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Counted(msgspec.Struct):
    usage: _Usage


class EmbeddingService:
    def __init__(self, engine: AsyncLLM, models: OpenAIServingModels, config: ChatConfig) -> None:
        templates = ChatTemplateConfig(
            chat_template=load_chat_template(config.chat_template),
            chat_template_content_format=config.chat_template_content_format,
            trust_request_chat_template=config.trust_request_chat_template,
            trust_request_mm_kwargs=config.trust_request_mm_kwargs,
            default_chat_template_kwargs=config.default_chat_template_kwargs,
        )
        self._serving = ServingEmbedding(engine, models, request_logger=None, chat_template_config=templates)
        self._media_folder = Path(engine.model_config.allowed_local_media_path)

    async def embed(self, body: Mapping[str, Any]) -> Text:
        async def create() -> Any:
            if "messages" not in body:
                return await self._serving(await asyncio.to_thread(parse_request, EmbeddingCompletionRequest, body))
            async with unpacked(body["messages"], self._media_folder) as messages:
                return await self._serving(parse_request(EmbeddingChatRequest, {**body, "messages": messages}))

        reply = bytes((await answer_of(create)).body)
        return Text(reply.decode(), input_tokens=msgspec.json.decode(reply, type=_Counted).usage.prompt_tokens)
