"""Weights in 8 bits, with a scale for each row: one format, and one product, for every stage."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from baton.kernels.native.library import can_run
from baton.kernels.native.operations import quantise_rows, scale_sums

FP8, INT8 = torch.float8_e4m3fn, torch.int8
STORED = {"fp8": FP8, "int8": INT8}
"""The type that weights are held in, by the value of the key `quantization`."""

LARGEST = {FP8: 448, INT8: 127}
LEAST_CAPABILITY = {FP8: (8, 9), INT8: (8, 0)}  # of a GPU that multiplies in that type
ALIGNMENT = 16  # a GPU's 8-bit products need sides that are multiples of this, and in int8 more rows than this
VALUES_AT_ONCE = 1 << 22  # of a weight, while it is quantised or widened
ROWS_AT_ONCE = {"cpu": 256, "cuda": 4096}  # of an int8 product, whose sums take four bytes each
NATIVE_ROWS, NATIVE_SUMS = 1536, 1 << 21  # of a piece of that product, whose sums then stay in a CPU's cache


def quantise(rows: Tensor, stored: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantises [rows, width] to 8-bit values of that shape, and float32 scales [rows, 1]."""
    largest = LARGEST[stored]
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / largest
    scaled = rows / scales
    return (scaled.round_() if stored == INT8 else scaled.clamp_(-largest, largest)).to(stored), scales


def fill_quantised(weight: Tensor, scales: Tensor, given: Tensor) -> None:
    """Quantises `given` into `weight` and `scales`, a few rows at a time, so that it is never whole in float32."""
    count = max(1, VALUES_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        weight[rows], scales[rows] = quantise(given[rows].to(weight.device), weight.dtype)


@torch.compiler.assume_constant_result
def multiplies_in(stored: torch.dtype, device: torch.device) -> bool:
    """Whether the device has instructions for products in this type. On any other, 8 bits save only memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= LEAST_CAPABILITY[stored]
    return stored == INT8 and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def quantised_linear(rows: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies rows [..., width] by a quantised weight.

    Each row is quantised at its own scale, so that its product does not depend on the other rows of a batch.
    """
    if rows.dtype in LARGEST:
        raise TypeError("This model converts a layer's input to 8 bits, so it cannot take the option quantization")
    flat = rows.reshape(-1, rows.shape[-1])
    if weight.dtype == INT8 and multiplies_in(INT8, rows.device):
        product = (_int8_with_kernels if can_run(flat) else _int8_in_pieces)(flat, weight, scales)
    elif weight.dtype == FP8 and rows.dtype == torch.bfloat16 and multiplies_in(FP8, rows.device):
        product = _fp8_product(flat, weight, scales)
    elif rows.is_cpu and not torch.compiler.is_compiling():
        product = _product_in_float32(flat, weight, scales)
    else:
        product = linear(flat, weight[: len(scales), : flat.shape[1]].to(rows.dtype).mul_(scales))
    product = product.reshape(*rows.shape[:-1], len(scales))
    return product if bias is None else product + bias


def aligned(values: Tensor) -> Tensor:
    """Pads an 8-bit weight with zeros, so that its sides are the multiples that a GPU's product needs."""
    return _padded(values, -values.shape[0] % ALIGNMENT, -values.shape[1] % ALIGNMENT)


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    return pad(values.view(torch.uint8), (0, columns, 0, rows)).view(values.dtype) if rows or columns else values


def _product_in_float32(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Widens a piece of the weight at a time. A CPU that lacks 8-bit products would mostly emulate bfloat16 too."""
    count, wide_rows = max(1, VALUES_AT_ONCE // weight.shape[1]), rows.float()
    product = rows.new_empty(len(rows), len(scales))
    for start in range(0, len(scales), count):
        piece = slice(start, start + count)
        product[:, piece] = linear(wide_rows, weight[: len(scales)][piece, : rows.shape[1]].float()).mul_(
            scales[piece].T
        )
    return product


def _fp8_product(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    weight = aligned(weight)
    values, row_scales = quantise(rows, FP8)
    values = _padded(values, 0, weight.shape[1] - values.shape[1])
    all_scales = pad(scales, (0, 0, 0, len(weight) - len(scales))) if len(weight) > len(scales) else scales
    product = torch._scaled_mm(values, weight.T, row_scales, all_scales.T, out_dtype=rows.dtype, use_fast_accum=True)
    return product[:, : len(scales)]


def _int8_with_kernels(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Gives what `_int8_product` does, in one pass over the rows and one over the sums."""
    product = rows.new_empty(len(rows), len(scales))
    pieces = max(1, math.ceil(len(rows) / NATIVE_ROWS))
    for own_rows, own_product in zip(rows.tensor_split(pieces), product.tensor_split(pieces), strict=True):
        values, row_scales = quantise_rows(own_rows)
        count = NATIVE_SUMS // max(1, len(values)) // 64 * 64
        for start in range(0, len(scales), count):
            columns = slice(start, min(start + count, len(scales)))
            sums = torch._int_mm(values, weight[columns].T)
            scale_sums(own_product[:, columns], sums, row_scales, scales[columns])
    return product


def _int8_in_pieces(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Multiplies `ROWS_AT_ONCE` rows at a time, except in compiled code, which serves every number of rows."""
    count = ROWS_AT_ONCE.get(rows.device.type, len(rows))
    if torch.compiler.is_compiling() or len(rows) <= count:
        return _int8_product(rows, weight, scales).to(rows.dtype)
    product = rows.new_empty(len(rows), len(scales))
    for start in range(0, len(rows), count):
        product[start : start + count] = _int8_product(rows[start : start + count], weight, scales)
    return product


def _int8_product(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Quantises the rows and multiplies in int8. The result is float32."""
    values, row_scales = quantise(rows, INT8)
    if rows.is_cuda:
        weight = aligned(weight)
        values = _padded(values, ALIGNMENT, weight.shape[1] - values.shape[1])
    sums = torch._int_mm(values, weight.T)[: rows.shape[0], : len(scales)]
    return (sums * row_scales).mul_(scales.T)
