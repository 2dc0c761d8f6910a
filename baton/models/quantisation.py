"""Weights in 8 bits, with a scale for each row."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from baton.models.weights import Slot

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and float32 scales [rows, 1]."""
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / LARGEST
    return (rows / scales).clamp(-LARGEST, LARGEST).to(FP8), scales


def fill_fp8(weight: Tensor, scales: Tensor, given: Tensor) -> None:
    for target, part in zip((weight, scales), to_fp8(given.to(weight.device)), strict=True):
        target.copy_(part)


def multiplies_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_linear(rows: Tensor, weight: Tensor, scales: Tensor, is_native: bool = False) -> Tensor:
    """Of [rows, width]. A native product needs sides that are multiples of 16; any other saves no time."""
    if not (is_native and rows.dtype == torch.bfloat16):
        return linear(rows, (weight.float() * scales).to(rows.dtype))
    values, row_scales = to_fp8(rows)
    return torch._scaled_mm(values, weight.T, row_scales, scales.T, out_dtype=rows.dtype, use_fast_accum=True)


class Fp8Table(nn.Module):
    """Embeddings, which come out in the number type that was the default when it was built."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.dtype = torch.get_default_dtype()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=FP8), requires_grad=False)
        self.scales = nn.Parameter(torch.empty(rows, 1, dtype=torch.float32), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return (self.weight.view(torch.uint8)[ids].view(FP8).float() * self.scales[ids]).to(self.dtype)

    def slots(self, name: str) -> dict[str, Slot]:
        return {f"{name}.weight": Slot(tuple(self.weight.shape), partial(fill_fp8, self.weight, self.scales))}
