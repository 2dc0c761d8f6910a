"""Text chat, through vLLM's own serving code."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic import PrivateAttr
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionResponse
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import ApiError, BadRequest
from baton.models.ar_inputs import engine_input
from baton.stages.messages import ChatOrder
from baton.validation import parse_fields

# These reach the connector, or vLLM's caches and request table, which all clients share.
INTERNAL_FIELDS = {"kv_transfer_params", "ec_transfer_params", "vllm_xargs", "mm_payload", "request_id"}
CLIENT_FIELDS = set(ChatCompletionRequest.model_fields) - INTERNAL_FIELDS


class _Request(ChatCompletionRequest):
    _rendered: Any = PrivateAttr(default=None)


class Chat(OpenAIServingChat):
    def __init__(self, engine: AsyncLLM, name: str) -> None:
        shared = {"request_logger": None, "chat_template": None, "chat_template_content_format": "auto"}
        models = OpenAIServingModels(engine, [BaseModelPath(name, name)])
        renderer = OnlineRenderer(engine.model_config, engine.renderer, **shared)
        super().__init__(engine, models, "assistant", online_renderer=renderer, **shared)

    async def answer(self, order: ChatOrder) -> AsyncGenerator[str, None]:
        """The response as JSON, or the events of a stream. A refusal comes before the first."""
        try:
            request = parse_fields(_Request, {name: order.body[name] for name in CLIENT_FIELDS & order.body.keys()})
            if order.prompt:
                request._rendered = await asyncio.to_thread(engine_input, order.prompt)
                if request.cache_salt:
                    request._rendered["cache_salt"] = request.cache_salt
            response = await self.create_chat_completion(request)
        except ApiError:
            raise
        except Exception as error:
            raise self._own_error(self.create_error_response(error)) from error
        if isinstance(response, ErrorResponse):
            raise self._own_error(response)
        if isinstance(response, ChatCompletionResponse):
            yield response.model_dump_json()
            return
        async with aclosing(response):
            # vLLM checks the sampling parameters only when the stream starts.
            first = await anext(response)
            if first.startswith('data: {"error"'):
                raise self._own_error(ErrorResponse.model_validate_json(first.removeprefix("data: ")))
            yield first
            async for event in response:
                yield event

    async def render_chat_request(self, request: _Request, *args: Any, **kwargs: Any) -> Any:
        if request._rendered is None:
            return await super().render_chat_request(request, *args, **kwargs)
        return [], [request._rendered]

    def _own_error(self, response: ErrorResponse) -> ApiError:
        kind = BadRequest if response.error.code < 500 or response.error.code == 501 else ApiError
        return kind(response.error.message, response.error.param)
