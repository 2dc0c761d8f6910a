"""Gives our attention for CPUs to a network of another library, which calls torch's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from baton.kernels.attention import FEWEST_NATIVE_KEYS
from baton.kernels.native import operations
from baton.kernels.native.library import prefers_native


def native_attention(like: Tensor, tokens: int) -> AbstractContextManager[object]:
    """A context in which torch's attention is ours, if that is faster for so many tokens of such a tensor."""
    return _NativeAttention() if prefers_native(like) and tokens >= FEWEST_NATIVE_KEYS else nullcontext()


class _NativeAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return (_attend if function is scaled_dot_product_attention else function)(*arguments, **options or {})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *others: Any, **options: Any
) -> Tensor:
    """Takes torch's arguments. Ours runs where each sequence sees all its keys, or all that a padding mask leaves."""
    is_padding = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[:3] == (len(key), 1, 1))
    is_plain = query.ndim == 4 and key.shape == value.shape and not others and not any(options.values())
    if not (is_padding and is_plain and key.shape[2] >= FEWEST_NATIVE_KEYS):
        return scaled_dot_product_attention(query, key, value, attn_mask, *others, **options)
    results = []
    for index in range(len(query)):
        queries, keys, values = (part[index].transpose(0, 1) for part in (query, key, value))
        slots = None if attn_mask is None else attn_mask[index, 0, 0].nonzero()[:, 0].contiguous()
        results.append(operations.attend(queries, keys, values, query.shape[3] ** -0.5, slots)[0])
    return torch.stack(results).transpose(1, 2)
