"""LoRA adapters, which clients ask for by their own names."""

from collections.abc import Mapping
from typing import Any, get_args

from vllm.config.lora import MaxLoRARanks
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

from baton.errors import StartError
from baton.models.hub.source import fetch_checkpoint

MOST_IN_A_BATCH = 8


class Adapters:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._checkpoints = {name: fetch_checkpoint(source) for name, source in sources.items()}

    def engine_defaults(self) -> dict[str, Any]:
        if not self._checkpoints:
            return {}
        rank = max(one.read_json("adapter_config.json").get("r", 1) for one in self._checkpoints.values())
        return {
            "enable_lora": True,
            "max_lora_rank": min((size for size in get_args(MaxLoRARanks) if size >= rank), default=rank),
            "max_loras": min(len(self._checkpoints), MOST_IN_A_BATCH),
        }

    async def load(self, models: OpenAIServingModels) -> None:
        for name, checkpoint in self._checkpoints.items():
            request = LoadLoRAAdapterRequest(lora_name=name, lora_path=str(checkpoint.folder))
            if isinstance(outcome := await models.load_lora_adapter(request), ErrorResponse):
                raise StartError(f"Cannot load the adapter {name}: {outcome.error.message}")
