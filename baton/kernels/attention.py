"""Attention in which every query sees every key. Queries, keys and values are [tokens, heads, head_size]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton.kernels.native import operations
from baton.kernels.native.library import prefers_native

Attended = tuple[Tensor, Tensor]
"""The result [tokens, heads, head_size], and the float32 logarithm [tokens, heads] of its softmax's denominator."""

aten = torch.ops.aten
FEWEST_NATIVE_KEYS = 256  # with fewer, one call of torch's for a whole batch is faster

_flash_3: Callable[..., tuple[Tensor, Tensor]] | None = None


def use_flash_3(varlen_function: Callable[..., Any]) -> None:
    """Has this process use version 3 of vLLM's `flash_attn_varlen_func`, in the place of torch's version 2."""
    global _flash_3
    _flash_3 = partial(varlen_function, fa_version=3, return_softmax_lse=True)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attends within one sequence, and returns [tokens, width]."""
    if prefers_native(queries) and len(keys) >= FEWEST_NATIVE_KEYS:
        return operations.attend(queries, keys, values, queries.shape[2] ** -0.5)[0].flatten(1)
    queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    return scaled_dot_product_attention(queries, keys, values, enable_gqa=True)[0].transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class Sequences:
    """Sequences that lie end to end, unpadded."""

    lengths: list[int]
    starts: Tensor | None  # int32 [sequences + 1], where there is flash attention for lengths that vary

    @classmethod
    def of(cls, lengths: list[int], like: Tensor) -> Self:
        if not _has_flash(like):
            return cls(lengths, None)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, starts.to(like.device, non_blocking=True))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Attended:
        """Attends within each sequence."""
        if self.starts is not None and _flash_3:
            longest = max(self.lengths)
            result, logarithm = _flash_3(queries, keys, values, longest, self.starts, longest, self.starts)
            return result, logarithm.T
        if self.starts is not None:
            bounds = (self.starts, self.starts, max(self.lengths), max(self.lengths))
            result, logarithm, *_ = aten._flash_attention_forward(queries, keys, values, *bounds, 0.0, False, False)
            return result, logarithm.T
        groups = [(len(list(equal)), length) for length, equal in groupby(self.lengths)]
        cut = (part.split([count * length for count, length in groups]) for part in (queries, keys, values))
        results, logarithms = [], []
        for shape, *parts in zip(groups, *cut, strict=True):  # neighbours of equal length make one batch
            result, logarithm = _attend_batch(*(part.unflatten(0, shape).transpose(1, 2) for part in parts))
            results.append(result.transpose(1, 2).flatten(0, 1))
            logarithms.append(logarithm.transpose(1, 2).flatten(0, 1))
        return (results[0], logarithms[0]) if len(groups) == 1 else (torch.cat(results), torch.cat(logarithms))

    def attend_with_context(
        self, queries: Tensor, keys: Tensor, values: Tensor, contexts: Sequence[Sequence[tuple[Tensor, Tensor]]]
    ) -> Tensor:
        """Attends within each sequence and to its context: runs of keys and values [1, heads, tokens, head_size].

        Runs are read where they lie, one at a time, and the results are weighed by their denominators.
        """
        result, logarithm = self.attend(queries, keys, values)
        cut = (part.transpose(0, 1)[None].split(self.lengths, 2) for part in (queries, result, logarithm))
        for runs, own_queries, own_result, own_logarithm in zip(contexts, *cut, strict=True):
            for count, run in enumerate(runs, 1):
                run_result, run_logarithm = _attend_batch(own_queries, *run)
                own_result.lerp_(run_result, (run_logarithm - own_logarithm).sigmoid()[..., None].to(run_result.dtype))
                if count < len(runs):
                    own_logarithm = torch.logaddexp(own_logarithm, run_logarithm)
        return result.flatten(1)


def _attend_batch(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Attends on [batch, heads, tokens, head_size], with the log denominators that torch's public function omits."""
    if prefers_native(queries) and keys.shape[2] >= FEWEST_NATIVE_KEYS:
        sequences = zip(*(part.transpose(1, 2) for part in (queries, keys, values)), strict=True)
        scale = queries.shape[3] ** -0.5
        done = [operations.attend(asking, own_keys, own_values, scale) for asking, own_keys, own_values in sequences]
        result, logarithm = (torch.stack(parts).transpose(1, 2) for parts in zip(*done, strict=True))
        return result, logarithm
    if _flash_3 and _has_flash(queries) and len(queries) == 1:
        queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
        asking, asked = (Sequences.of([len(part)], part).starts for part in (queries, keys))
        result, logarithm = _flash_3(queries, keys, values, len(queries), asking, len(keys), asked)
        return result.transpose(0, 1)[None], logarithm[None]
    if queries.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu.default(queries, keys, values)
    if _has_flash(queries):
        return aten._scaled_dot_product_flash_attention(queries, keys, values)[:2]
    # This kernel wants as many heads of keys as of queries, so the heads that share a key become one long sequence.
    stacked = queries.reshape(*keys.shape[:2], -1, queries.shape[3])
    result, logarithm, *_ = aten._scaled_dot_product_efficient_attention(stacked, keys, values, None, True)
    return result.reshape(queries.shape), logarithm[..., : stacked.shape[2]].reshape(queries.shape[:3])


def _has_flash(like: Tensor) -> bool:
    """Whether flash attention takes such a tensor. float16 is left out: it is what GPUs too old for it run."""
    return like.is_cuda and like.dtype == torch.bfloat16
