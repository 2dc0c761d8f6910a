"""Keeps a model's final hidden states in vLLM's paged cache, so that they are handed over exactly as KV is.

They lie in layers of the same shape as the attention layers', and so at the same slots. Chunked prefill, prefix hits,
preemption, tensor parallelism and the NIXL write then work for them unchanged, and vLLM counts their memory.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context

from baton.models.family import HIDDEN_STATES


class HiddenStateCache(nn.Module):
    def __init__(self, row_shape: tuple[int, int, int], like: Any, first_index: int, config: VllmConfig) -> None:
        """`like` is an attention layer of the model. `row_shape` is [layers, all KV heads, key and value]."""
        super().__init__()
        self.row_shape = layers, heads, _ = row_shape
        first_head = get_tensor_model_parallel_rank() * heads // get_tensor_model_parallel_world_size()
        self.own_heads = slice(first_head, first_head + like.num_kv_heads)
        self.layers = nn.ModuleList(
            Attention(
                like.num_heads,
                like.head_size,
                like.impl.scale,
                like.num_kv_heads,
                cache_config=config.cache_config,
                prefix=f"{HIDDEN_STATES}.{first_index + index}",
            )
            for index in range(layers)
        )

    def forward(self, hidden: Tensor) -> None:
        """Caches the states, with fixed shapes for a CUDA graph. Padding has slot -1, and goes to unused block 0."""
        layers, heads, width = self.row_shape
        rows = pad(hidden, (0, layers * heads * width - hidden.shape[1])).view(-1, layers, heads, width)
        for index, layer in enumerate(self.layers):
            _, _, cache, slots = get_attention_context(layer.layer_name)
            if slots is not None and cache.numel():  # not so while vLLM measures memory
                slots = slots.clamp(min=0)
                cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows[: len(slots), index, self.own_heads]
