"""The kernels as functions on tensors. Call one only if `library.can_run` its input; none is recorded by autograd."""

import numpy as np
import torch
from torch import Tensor

from baton.kernels.native.huge_pages import in_huge_pages
from baton.kernels.native.library import call, can_run, library


class PackedWeight:
    """A weight [width, depth] in bfloat16, laid out for products with rows of the type that it came in."""

    @staticmethod
    def takes(weight: Tensor) -> bool:
        """Whether there is a product for this weight. In bfloat16, it multiplies two channels at a time."""
        if not can_run(weight):
            return False
        return weight.dtype == torch.float32 or (bool(_constant("multiplies_pairs")) and weight.shape[1] % 2 == 0)

    def __init__(self, weight: Tensor) -> None:
        (self._width, self._depth), self._dtype = weight.shape, weight.dtype
        panel = _constant("panel_width")
        padded = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, -self._width % panel))
        if _is_bfloat16(weight):
            in_order = padded.reshape(-1, panel, self._depth // 2, 2).transpose(1, 2)
        else:
            in_order = padded.view(-1, 2, panel // 2, self._depth).permute(0, 3, 2, 1)
        self._panels = in_huge_pages(in_order.nbytes).view(torch.bfloat16).view(in_order.shape).copy_(in_order)

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if (rows.dtype, rows.shape[-1]) != (self._dtype, self._depth):
            raise TypeError(f"This weight takes {self._depth} of {self._dtype}, not {rows.shape[-1]} of {rows.dtype}")
        flat, per_word = _as_rows(rows), 4 // rows.itemsize
        if flat.stride(0) % per_word or flat.storage_offset() % per_word:
            flat = flat.clone(memory_format=torch.contiguous_format)
        output = rows.new_empty(*rows.shape[:-1], self._width)
        if len(flat):
            scratch = flat.new_empty(flat.shape)
            operands = flat, flat.stride(0) // per_word, self._panels, bias, scratch
            call("multiply", output, *operands, len(flat), self._depth // per_word, self._width, _is_bfloat16(rows))
        return output


def rms_norm(rows: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor | None]:
    """Adds the residual if there is one, and returns the norm of the sum, and the sum."""
    rows, width = rows.contiguous(), rows.shape[-1]
    output, summed = torch.empty_like(rows), None
    if residual is not None:
        residual, summed = residual.contiguous(), torch.empty_like(rows)
    call("rms_norm", output, summed, rows, residual, weight, rows.numel() // width, width, epsilon, _is_bfloat16(rows))
    return output, summed


def silu_gate(gate_up: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    width = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], width)
    call("silu_gate", output, gate_up.contiguous(), output.numel() // width, width, _is_bfloat16(gate_up))
    return output


def rotate(heads: Tensor, positions: Tensor, table: Tensor, head_size: int) -> Tensor:
    """Rope on [tokens, heads x head_size]. `table` has the cosines and then the sines of each int64 position."""
    flat, output = _as_rows(heads.flatten(1)), heads.new_empty(heads.shape)
    sizes = len(flat), flat.shape[1] // head_size, head_size, table.shape[1]
    call("rotate", output, flat, flat.stride(0), positions, table, *sizes, _is_bfloat16(heads))
    return output


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises [rows, width] to int8 values of that shape, and float32 scales [rows, 1]."""
    rows = _as_rows(rows)
    values, scales = rows.new_empty(rows.shape, dtype=torch.int8), rows.new_empty(len(rows), 1, dtype=torch.float32)
    call("quantise_rows", values, scales, rows, rows.stride(0), *rows.shape, _is_bfloat16(rows))
    return values, scales


def scale_sums(output: Tensor, sums: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
    """Fills `output`, whose rows are each contiguous, with int32 sums times the float32 scales of row and column."""
    operands = sums.contiguous(), row_scales.contiguous(), column_scales.contiguous()
    call("scale_sums", output, output.stride(0), *operands, *output.shape, _is_bfloat16(output))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    slots: Tensor | None = None,
    ranges: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention on [tokens, heads, head_size], with the logarithms [tokens, heads] of its softmax's denominators.

    With int64 `slots`, only those keys count. `ranges` [tokens, 2] has the first and last that each sees.
    """
    tokens, heads, size = queries.shape
    queries, keys, values = (part if part.stride(2) == 1 else part.contiguous() for part in (queries, keys, values))
    output, logarithms = queries.new_empty(queries.shape), queries.new_empty(tokens, heads, dtype=torch.float32)
    operands = queries, *queries.stride()[:2], keys, values, *keys.stride()[:2], *values.stride()[:2], slots, ranges
    sizes = tokens, len(keys if slots is None else slots), heads, keys.shape[1], size
    call("attend", output, logarithms, *operands, *sizes, float(scale), _is_bfloat16(queries))
    return output, logarithms


def cache_tokens(cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Writes keys and values [tokens, heads, head_size] to their int64 slots of [slots, heads, key then value]."""
    _, heads, size = keys.shape
    keys, values, item = _as_rows(keys.flatten(1)), _as_rows(values.flatten(1)), cache.itemsize
    strided = keys, keys.stride(0) * item, values, values.stride(0) * item
    call("cache_tokens", cache, *strided, slots, len(slots), heads, size * item)


def attend_paged(
    output: Tensor,
    queries: Tensor,
    cache: Tensor,
    tables: tuple[np.ndarray, ...],
    block_size: int,
    window: int,
    scale: float,
) -> None:
    """Fills the rows of `output` whose requests have one token in this step, from [slots, heads, key then value].

    `tables` are int32: each request's blocks, its first row of the step, and its length. A `window` of 0 is none.
    """
    blocks, starts, lengths = (table.astype(np.int32, casting="no", copy=False) for table in tables)
    flat, (_, heads, size) = _as_rows(queries.flatten(1)), queries.shape
    requests = blocks, blocks.strides[0] // blocks.itemsize, starts, lengths, len(lengths)
    sizes = block_size, window, heads, cache.shape[1], size
    call("attend_paged", output, flat, flat.stride(0), cache, *requests, *sizes, float(scale), _is_bfloat16(queries))


def _constant(name: str) -> int:
    """What the kernels' function of this name says about the CPU that they were built for."""
    return getattr(library(), name)()


def _as_rows(tensor: Tensor) -> Tensor:
    """A tensor as a matrix whose rows are each contiguous. It copies only if it must."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _is_bfloat16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16
