"""Paged attention on our kernels, which read the cache where it lies, or where they cannot run, in plain torch."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

from baton.kernels.native import operations
from baton.kernels.native.library import can_run, prefers_native
from baton.vllm_cpu.attention_plan import Batch, Group


class SdpaBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["SdpaAttention"]:
        return SdpaAttention

    @staticmethod
    def get_builder_cls() -> type["SdpaBuilder"]:
        return SdpaBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Prefers small blocks: what follows a prefix's last whole block is computed again, which is dear on a CPU."""
        return 16

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True


class SdpaBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # FlashAttention ignores spans unless the configuration announces them, so this back end does too.
        self._has_spans = vllm_config.model_config.is_mm_prefix_lm

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        common = common_attn_metadata
        return Batch(
            starts=common.query_start_loc.numpy()[: common.num_reqs + 1],
            lengths=common.seq_lens.numpy()[: common.num_reqs],
            blocks=common.block_table_tensor.numpy(),
            block_size=self.kv_cache_spec.block_size,
            spans=(common.mm_req_doc_ranges or {}) if self._has_spans else {},
            is_causal=common.causal,
        )


@dataclass
class SdpaAttention(AttentionImpl):
    num_heads: int
    head_size: int
    scale: float
    num_kv_heads: int
    alibi_slopes: list[float] | None = None
    sliding_window: int | None = None
    kv_cache_dtype: str = "auto"
    logits_soft_cap: float | None = None
    attn_type: str = "decoder"
    kv_sharing_target_layer_name: str | None = None
    sinks: None = None

    def __post_init__(self) -> None:
        if self.alibi_slopes is not None and self.attn_type != "decoder":
            raise ValueError("An encoder with ALiBi needs a GPU")

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """Caches keys and values. Only a dummy run has slots of -1 on a CPU; they may land in the unused block 0."""
        if can_run(kv_cache) and key.shape == value.shape and key.dtype == value.dtype == kv_cache.dtype:
            return operations.cache_tokens(_rows(kv_cache), key, value, slots)
        _rows(kv_cache).index_copy_(0, slots.clamp(min=0), torch.cat([key, value], -1))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Any,
        value: Any,
        kv_cache: Tensor,
        batch: Batch | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if batch is None:
            return output.zero_()
        if self.attn_type == "encoder_only":
            for rows_of_one in (slice(*ends) for ends in pairwise(batch.starts)):
                output[rows_of_one] = self._attend_uncached(query[rows_of_one], key[rows_of_one], value[rows_of_one])
            return output
        rows, window, size = _rows(kv_cache), self.sliding_window, self.head_size
        is_plain = self.alibi_slopes is None and not self.logits_soft_cap and rows.shape[2] == 2 * size
        if is_plain and can_run(query):
            tables = batch.blocks, batch.starts, batch.lengths
            operations.attend_paged(output, query, rows, tables, batch.block_size, window or 0, self.scale)
        else:
            for group in batch.decodes(window):
                output[group.rows] = self._attend(query[group.rows], rows, group, is_plain)
        for prefill in batch.prefills(window):
            if is_plain and prefers_native(query):
                operands = query[prefill.rows], rows[..., :size], rows[..., size:]
                output[prefill.rows] = operations.attend(*operands, self.scale, prefill.slots, prefill.ranges)[0]
            else:
                output[prefill.rows] = self._attend(query[prefill.rows], rows, prefill.group, is_plain)
        return output

    def _attend_uncached(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends among all the tokens [tokens, heads, head_size] of one request to an encoder, which has no cache."""
        queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        places = torch.arange(keys.shape[2])
        mask = (places[:, None] - places).abs() < self.sliding_window if self.sliding_window else None
        if self.logits_soft_cap:
            return self._attend_by_scores(queries, keys, values, mask)[0].transpose(0, 1)
        attended = scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)
        return attended[0].transpose(0, 1)

    def _attend(self, queries: Tensor, rows: Tensor, group: Group, is_plain: bool) -> Tensor:
        """Attends in torch, from a group's queries [rows, heads, head_size] to a copy of its rows of the cache."""
        seen = rows.index_select(0, group.slots).view(group.requests, -1, *rows.shape[1:]).transpose(1, 2)
        keys, values = seen[..., : self.head_size], seen[..., self.head_size :]
        if is_plain and len(queries) == group.requests:
            # The heads that share a key stand in for a sequence of queries, so each key is read once.
            stacked = queries.view(group.requests, self.num_kv_heads, -1, self.head_size)
            return scaled_dot_product_attention(stacked, keys, values, group.mask, scale=self.scale).flatten(1, 2)
        queries = queries.unflatten(0, (group.requests, -1)).transpose(1, 2)
        if is_plain:
            attended = scaled_dot_product_attention(
                queries, keys, values, group.mask, scale=self.scale, enable_gqa=True
            )
        else:
            attended = self._attend_by_scores(queries, keys, values, group.mask)
        return attended.transpose(1, 2).flatten(0, 1)

    def _attend_by_scores(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        keys, values = (part.repeat_interleave(self.num_heads // self.num_kv_heads, 1) for part in (keys, values))
        scores = (queries @ keys.transpose(2, 3)).float() * self.scale
        if self.logits_soft_cap:
            scores = self.logits_soft_cap * torch.tanh(scores / self.logits_soft_cap)
        if self.alibi_slopes is not None:
            # Softmax ignores what is constant for a query, so the key's index serves as the distance.
            scores += torch.tensor(self.alibi_slopes)[:, None, None] * torch.arange(-keys.shape[2], 0)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        return scores.softmax(-1).to(values.dtype) @ values


def _rows(kv_cache: Tensor) -> Tensor:
    """Views the cache [blocks, heads, tokens, key then value] as [slots, heads, key then value]."""
    _, heads, _, width = kv_cache.shape
    return kv_cache.transpose(1, 2).view(-1, heads, width)
