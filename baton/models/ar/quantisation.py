"""Baton's 8-bit format as a quantisation method of vLLM's, so that an engine holds what a second stage holds."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

from baton.kernels.quantisation import FP8, INT8, fill_quantised, quantised_linear
from baton.models.nn.linear import QuantisedTable

METHODS = {"fp8": "baton_fp8", "int8": "baton_int8"}
"""Maps Baton's key `quantization` to the value of vLLM's engine option of that name."""

CAST_TO_THEIR_WEIGHTS = ("kv_b_proj", "embedding_projection")
"""Layers whose input vLLM converts to the type of their weight, which therefore cannot be 8 bits."""


def stored_type(config: VllmConfig) -> torch.dtype | None:
    """The 8-bit type for a model's weights that are in none of vLLM's layers. vLLM's own fp8 methods count too."""
    if isinstance(config.quant_config, RowConfig):
        return config.quant_config.stored
    return FP8 if str(config.model_config.quantization).startswith("fp8") else None


def embedding_table(rows: int, width: int, config: VllmConfig) -> Any:
    stored = stored_type(config)
    return QuantisedTable(rows, width, stored) if stored else VocabParallelEmbedding(rows, width)


class RowMethod(LinearMethodBase):
    """Quantises each tensor as it arrives, before it is sharded: its scales do not depend on the number of GPUs."""

    def __init__(self, stored: torch.dtype) -> None:
        self._stored = stored

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: Any,
        weight_loader: Callable[..., Any],
        **__: Any,
    ) -> None:
        def load(parameter: Tensor, given: Tensor, *shard: Any, **options: Any) -> None:
            values = torch.empty(given.shape, dtype=self._stored, device=parameter.device)
            scales = torch.empty(len(given), 1, dtype=torch.float32, device=parameter.device)
            fill_quantised(values, scales, given)
            weight_loader(parameter, values, *shard, **options)
            weight_loader(layer.scales, scales, *shard, **options)

        rows = sum(output_partition_sizes)
        weight = nn.Parameter(torch.empty(rows, input_size_per_partition, dtype=self._stored), requires_grad=False)
        scales = nn.Parameter(torch.full((rows, 1), torch.nan, dtype=torch.float32), requires_grad=False)
        set_weight_attrs(weight, {"input_dim": 1, "output_dim": 0, "weight_loader": load})
        set_weight_attrs(scales, {"output_dim": 0})
        layer.weight, layer.scales = weight, scales

    def apply(self, layer: Any, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return quantised_linear(rows, layer.weight, layer.scales, bias)


class RowConfig(QuantizationConfig):
    name: ClassVar[str]
    stored: ClassVar[torch.dtype]

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RowConfig":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """Chooses a layer's method. Experts that vLLM routes keep vLLM's own, which come with its kernels."""
        if isinstance(layer, RoutedExperts):
            from vllm.model_executor.layers.quantization.online import fp8, int8

            if self.stored == INT8:
                return int8.Int8OnlineMoEMethod(moe=layer.moe_config)
            return fp8.Fp8PerTensorOnlineMoEMethod(moe=layer.moe_config)
        if not isinstance(layer, LinearBase):
            return None
        return UnquantizedLinearMethod() if prefix.endswith(CAST_TO_THEIR_WEIGHTS) else RowMethod(self.stored)


@register_quantization_config(METHODS["fp8"])
class Fp8Config(RowConfig):
    name, stored = METHODS["fp8"], FP8


@register_quantization_config(METHODS["int8"])
class Int8Config(RowConfig):
    name, stored = METHODS["int8"], INT8
