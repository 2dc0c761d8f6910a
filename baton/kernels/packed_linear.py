"""Matrix products on a CPU, on weights laid out for them once.

With a few rows, as in decoding, torch's default library reads the weights at half the memory's speed or less.
"""

import platform
from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.native.library import prefers_native
from baton.kernels.native.operations import PackedWeight

Product = Callable[[Tensor, Tensor | None], Tensor]
"""Multiplies rows by one weight, and adds the bias if there is one."""

TYPICAL_ROWS = 16
WIDEST = 10240  # outputs of one call; with more, they leave the cache between its passes over them


def pack(weight: Tensor) -> Product | None:
    """A faster product for this weight, or None if torch's own is the best."""
    weight = weight.detach()
    if not (weight.is_cpu and weight.ndim == 2 and weight.numel()):
        return None
    if prefers_native(weight) and PackedWeight.takes(weight) and _fits_bfloat16(weight):
        return PackedWeight(weight)
    if platform.machine() != "x86_64":
        return None
    if weight.dtype == torch.float32 and "fbgemm" in torch.backends.quantized.supported_engines and _fits_half(weight):
        return _with_half_weights(weight)
    return with_onednn(weight, TYPICAL_ROWS)


def with_onednn(weight: Tensor, typical_rows: int) -> Product | None:
    """oneDNN's product on a weight that it has packed, or None if it has none for this device and number type."""
    is_native = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and (weight.dtype == torch.float32 or is_native)):
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)
    return lambda rows, bias: torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether bfloat16 holds these values exactly, as it does those of most checkpoints."""
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(rows.bfloat16().float(), rows) for rows in weight.split(256)
    )


def _fits_half(weight: Tensor) -> bool:
    """Whether float16's error is below float32's rounding, as with 16-bit weights: only their tiniest values change."""
    error = max(float((rows.half().float() - rows).norm()) for rows in weight.split(256))
    return error * (1 + len(weight) // 256) ** 0.5 <= 2**-24 * float(weight.norm()) < torch.inf


def _with_half_weights(weight: Tensor) -> Product:
    """A product on float16 weights: half the bytes to read, while all arithmetic stays in float32."""
    if len(weight) > WIDEST:
        parts = [_with_half_weights(part) for part in weight.chunk(-(-len(weight) // WIDEST))]
        return lambda rows, bias: _add(torch.cat([part(rows, None) for part in parts], -1), bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # its wrapper takes as long as a small product
    return lambda rows, bias: _add(multiply(rows, packed), bias)


def _add(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)
