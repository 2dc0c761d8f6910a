"""vLLM's chat, with prompts that a family has built, and with refusals for what vLLM would ignore or die of."""

import asyncio
from pkgutil import resolve_name
from typing import Any, Self

from pydantic import PrivateAttr
from torch import Tensor
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import BadRequest
from baton.models.ar.inputs import engine_input
from baton.models.family import Family
from baton.models.prompt import Prompt
from baton.stages.ar.config import ChatConfig
from baton.stages.ar.text.plain_text import PlainTextRenderer
from baton.stages.ar.text.template import Template
from baton.vllm_private import constrain_to_tools, template_variables


class ChatRequest(ChatCompletionRequest):
    _prompt: Prompt | None = PrivateAttr(default=None)

    def of(self, prompt: Prompt | None) -> Self:
        self._prompt = prompt
        return self


class Chat(OpenAIServingChat):
    def __init__(self, engine: AsyncLLM, models: OpenAIServingModels, family: Family, config: ChatConfig) -> None:
        self._family, self.template = family, Template(engine, family, config)
        shared = {
            "request_logger": None,
            "chat_template": self.template.override,
            "chat_template_content_format": config.chat_template_content_format,
            "trust_request_chat_template": config.trust_request_chat_template,
            "default_chat_template_kwargs": self.template.defaults,
            "enable_auto_tools": True,
            "tool_parser": self.template.tool_parser,
            "reasoning_parser": engine.vllm_config.structured_outputs_config.reasoning_parser,
        }
        trusts = config.trust_request_mm_kwargs or family.processor_options is not None
        plain: Any = PlainTextRenderer(engine.renderer, self.template.text, self.template.defaults)
        renderer = OnlineRenderer(engine.model_config, plain, trust_request_mm_kwargs=trusts, **shared)
        super().__init__(
            engine,
            models,
            "assistant",
            online_renderer=renderer,
            enable_prompt_tokens_details=config.enable_prompt_tokens_details,
            enable_per_request_metrics=True,
            **shared,
        )

    async def render_chat_request(self, request: ChatRequest, *args: Any, **kwargs: Any) -> Any:
        if request._prompt:
            return [], [await self._take_prompt(request, request._prompt)]
        self._check_options(request)
        if self._family.media_fitter:
            fit = resolve_name(self._family.media_fitter)
            await asyncio.to_thread(fit, request, self.renderer, self.input_processor.mm_encoder_cache_size)
        rendered = await super().render_chat_request(request, *args, **kwargs)
        if not isinstance(rendered, ErrorResponse):
            prompt = rendered[1][0]
            self._check_media(prompt)
            self._check_embeddings(prompt)
            self._salt_media(prompt, request.cache_salt)
        return rendered

    async def _take_prompt(self, request: ChatRequest, prompt: Prompt) -> Any:
        if request.tool_choice != "none":
            constrain_to_tools(self, request)
        return await asyncio.to_thread(engine_input, prompt.salted(request.cache_salt or ""))

    def _salt_media(self, rendered: Any, salt: str | None) -> None:
        """Salts the media's hashes, which vLLM does not. The processor's cache, if it is on, needs them plain."""
        if salt and "mm_hashes" in rendered and not self.model_config.get_multimodal_config().mm_processor_cache_gb:
            rendered["mm_hashes"] = {kind: [one + salt for one in some] for kind, some in rendered["mm_hashes"].items()}

    def _check_options(self, request: ChatRequest) -> None:
        if template_variables(self, request).get("enable_thinking") and not self.template.may_reason:
            raise BadRequest("This model cannot reason: leave out reasoning_effort and enable_thinking")
        if request.documents and not self.template.mentions("documents"):
            raise BadRequest("This model's chat template does not read documents", "documents")
        if self._family.processor_options:
            if request.media_io_kwargs:
                raise BadRequest("This model cannot honour media_io_kwargs", "media_io_kwargs")
            self._family.check_processor_options(request.mm_processor_kwargs)

    def _check_media(self, rendered: Any) -> None:
        places = [place for some in rendered.get("mm_placeholders", {}).values() for place in some]
        if not places:
            return
        largest, limit = max(place.get_num_embeds() for place in places), self.input_processor.mm_encoder_cache_size
        if largest > limit:
            raise BadRequest(
                f"messages: one image or video needs {largest:,} tokens, and the limit is {limit:,}. Send a smaller or "
                "shorter one, or cut it into fewer slices; or raise max_num_batched_tokens on the server",
                "messages",
            )

    def _check_embeddings(self, rendered: Any) -> None:
        """Refuses embeddings that do not fill their placeholders, which vLLM would find in the middle of a step."""
        width = self.model_config.get_hidden_size()
        for kind, places in rendered.get("mm_placeholders", {}).items():
            for item, place in zip(rendered["mm_kwargs"][kind], places, strict=True):
                given = item[f"{kind}_embeds"].data if item and f"{kind}_embeds" in item else None
                rows = place.get_num_embeds()
                if isinstance(given, Tensor) and (given.shape[:-1].numel() != rows or given.shape[-1] % width):
                    message = f"messages: {kind}_embeds needs {rows} rows of {width}, not {list(given.shape)}"
                    raise BadRequest(message, "messages")
