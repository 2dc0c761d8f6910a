"""Chat and text completions, through vLLM's own serving code."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.v1.engine.async_llm import AsyncLLM

from baton.models.family import Family
from baton.stages.ar.client import ChatOrder, EngineFacts
from baton.stages.ar.config import ChatConfig
from baton.stages.ar.engine.transcript import TRANSCRIPT, Transcript
from baton.stages.ar.text.attachments import unpacked
from baton.stages.ar.text.chat import Chat, ChatRequest
from baton.stages.ar.text.protocol import answer_of, own_error, parse_request


class TextService:
    """Answers a request by yielding its response as JSON, or a stream's events. A refusal comes before the first."""

    def __init__(self, engine: AsyncLLM, models: OpenAIServingModels, family: Family, config: ChatConfig) -> None:
        self._chat = Chat(engine, models, family, config)
        self.renderer = self._chat.online_renderer
        self._media_folder = Path(engine.model_config.allowed_local_media_path)
        self._completion = OpenAIServingCompletion(
            engine,
            models,
            online_renderer=self.renderer,
            request_logger=None,
            enable_prompt_tokens_details=config.enable_prompt_tokens_details,
        )

    def completed(self, facts: EngineFacts) -> EngineFacts:
        """The facts, with those of the model's chat."""
        config, template = self._chat.model_config, self._chat.template
        media = MULTIMODAL_REGISTRY.get_processing_info(config).allowed_mm_limits if facts.reads_media else {}
        return replace(
            facts,
            reads_sound=bool(media.get("audio")),
            may_reason=template.may_reason,
            chooses_tools=template.chooses_tools,
            shows_tool_calls=template.shows_tool_calls,
        )

    def chat(self, order: ChatOrder, transcript: Transcript) -> AsyncGenerator[str, None]:
        async def create() -> Any:
            async with unpacked(order.body["messages"], self._media_folder) as messages:
                request = parse_request(ChatRequest, {**order.body, "messages": messages})
                return await self._chat.create_chat_completion(request.of(order.prompt))

        return _relay(create, transcript)

    def complete(self, body: Mapping[str, Any], transcript: Transcript) -> AsyncGenerator[str, None]:
        return _relay(lambda: self._completion.create_completion(parse_request(CompletionRequest, body)), transcript)


async def _relay(create: Callable[[], Awaitable[Any]], transcript: Transcript) -> AsyncGenerator[str, None]:
    """Yields vLLM's answer. It needs a task of its own, whose transcript it sets."""
    TRANSCRIPT.set(transcript)
    response = await answer_of(create)
    if isinstance(response, BaseModel):
        yield response.model_dump_json()
        return
    async with aclosing(response):
        # vLLM checks the sampling parameters only when the stream starts.
        async for event in response:
            if event.startswith('data: {"error"'):
                raise own_error(ErrorResponse.model_validate_json(event.removeprefix("data: ")))
            if not transcript.is_replaying:
                yield event
