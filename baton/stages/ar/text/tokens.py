"""Texts to tokens and back, through vLLM's own serving code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeChatRequest, TokenizeCompletionRequest
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import BadRequest
from baton.stages.ar.client import Text
from baton.stages.ar.text.attachments import unpacked
from baton.stages.ar.text.protocol import answer_of, parse_request


class TokenService:
    def __init__(self, engine: AsyncLLM, models: OpenAIServingModels, renderer: OnlineRenderer | None) -> None:
        """`renderer` is that of the model's chat, if it has one, so that messages get the same tokens as there."""
        plain = {"request_logger": None, "chat_template": None, "chat_template_content_format": "auto"}
        renderer = renderer or OnlineRenderer(engine.model_config, engine.renderer, **plain)
        self._serving = ServingTokenization(
            models,
            renderer,
            chat_template=renderer.chat_template,
            chat_template_content_format=renderer.chat_template_content_format,
            default_chat_template_kwargs=renderer.default_chat_template_kwargs,
            trust_request_chat_template=renderer.trust_request_chat_template,
        )
        self._engine, self._media_folder = engine, Path(engine.model_config.allowed_local_media_path)

    async def tokenize(self, body: Mapping[str, Any]) -> Text:
        async def create() -> Any:
            if "messages" not in body:
                return await self._serving.create_tokenize(parse_request(TokenizeCompletionRequest, body), None)
            async with unpacked(body["messages"], self._media_folder) as messages:
                request = parse_request(TokenizeChatRequest, {**body, "messages": messages})
                return await self._serving.create_tokenize(request, None)

        self._check_tokenizer()
        return Text((await answer_of(create)).model_dump_json())

    async def detokenize(self, body: Mapping[str, Any]) -> Text:
        self._check_tokenizer()
        request = parse_request(DetokenizeRequest, body)
        count = max(self._engine.renderer.tokenizer.max_token_id + 1, self._engine.model_config.get_vocab_size())
        if max(request.tokens, default=0) >= count:  # a tokenizer would pass over it
            raise BadRequest(f"tokens: this model's are numbered from 0 to {count - 1}", "tokens")
        return Text((await answer_of(lambda: self._serving.create_detokenize(request, None))).model_dump_json())

    def _check_tokenizer(self) -> None:
        if self._engine.renderer.tokenizer is None:
            raise BadRequest("This model's engine has no tokenizer", "model")
