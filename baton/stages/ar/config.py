"""The `ar` stage's section of the configuration, and the engine options that its callers require."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from baton.config import Section
from baton.errors import BadRequest, StartError
from baton.models.family import Family
from baton.stages.kind import StageConfig

OFFLOADING = ("cpu_offload_gb", "offload_group_size")  # engine options that work through vLLM's own stacks of layers

# The connector sends whole layers, unscaled, from workers that all hold the same tokens.
FOR_EXPORTS = {
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "kv_cache_dtype": "auto",
    "kv_transfer_config": None,
}
FOR_FRAMES = {"worker_extension_cls": "baton.stages.ar.frames.WorkerExtension"}


class ChatConfig(Section):
    """The options of `vllm serve` that are not the engine's, under their names there."""

    chat_template: str | None = Field(default=None, description="a file, or the template itself")
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = Field(default={}, description="variables for the template")
    tool_call_parser: str | None = Field(default=None, description="by default, told from the template")
    enable_prompt_tokens_details: bool = False
    trust_request_chat_template: bool = False
    trust_request_mm_kwargs: bool = False


class ArConfig(StageConfig):
    engine: dict[str, Any] = Field(default={}, description="vLLM's engine arguments")
    chat: ChatConfig = ChatConfig()
    adapters: dict[str, str] = Field(default={}, description="LoRA: a name for clients, to a hub id or a folder")

    def count_workers(self) -> int:
        sizes = [self.engine.get(f"{way}_parallel_size", 1) for way in ("tensor", "pipeline", "data")]
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise StartError("A parallel size must be a whole number of at least 1")
        return math.prod(sizes)

    def model_names(self) -> list[str]:
        return list(self.adapters)

    def computing_options(self) -> Mapping[str, Any]:
        return self.engine

    def obstacle_to_sharing(self) -> str | None:
        if self.count_workers() > 1:
            return "its engine is split over several devices"
        for name in ("quantization", "load_format", "speculative_config", "model_impl", *OFFLOADING):
            if self.engine.get(name):
                return f"it has the engine option {name}"
        return None

    def check(self, family: Family, is_used: bool) -> None:
        for_vllms_classes = ["adapters"] if self.adapters else []
        for_vllms_classes += filter(self.engine.get, OFFLOADING)
        for_vllms_classes += self.chat.model_dump(exclude_defaults=True, exclude={"enable_prompt_tokens_details"})
        if for_vllms_classes and (family.engine_classes or not is_used):
            raise StartError(f"This model cannot honour the option {for_vllms_classes[0]}")
        try:
            family.check_processor_options(self.engine.get("mm_processor_kwargs"))
        except BadRequest as error:
            raise StartError(f"The engine option {error}") from None
