"""Matrix products on a CPU through oneDNN, on weights laid out for it once.

With a few rows, as in decoding, torch's default library reads the weights at half the memory's speed or less.
"""

import platform

import torch
from torch import Tensor

TYPICAL_ROWS = 16


def can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.ndim == 2 and platform.machine() == "x86_64"):
        return False
    return torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


def packed_linear(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")
