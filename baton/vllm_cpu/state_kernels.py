"""The kernels that move a recurrent layer's state from block to block, so that the prefix cache can keep the old one.

As in `batch_kernels`, there is no speculative decoding: each request accepts exactly one token a step.
"""

import ctypes
from typing import Any

from torch import Tensor

from baton.vllm_cpu.batch_kernels import table_at


def advance_columns(
    states: Tensor,
    columns: Tensor,
    computed: Tensor,
    query_start: Tensor,
    accepted: Tensor,
    old_columns: Tensor,
    offsets: Tensor,
    requests: int,
    MAMBA_BLOCK_SIZE: int,
    **_: Any,
) -> None:
    """Points each request's state at the block of its last token, and records the block where it was."""
    rows = states.numpy()[:requests]
    old_columns.numpy()[rows], offsets.numpy()[rows] = columns.numpy()[rows], 0
    lengths = computed.numpy()[rows] + query_start[: requests + 1].diff().numpy()
    columns.numpy()[rows] = (lengths - 1) // MAMBA_BLOCK_SIZE


def copy_moved_states(
    columns: Tensor,
    old_columns: Tensor,
    offsets: Tensor,
    tables: Tensor,
    table_stride: int,
    addresses: Tensor,
    block_strides: Tensor,
    element_bytes: Tensor,
    inner_sizes: Tensor,
    widths: Tensor,
    groups: Tensor,
    row_counts: Tensor,
    row_strides: Tensor,
    states: Tensor,
    requests: int,
    CONV_STATE_DIM_FIRST: bool,
    **_: Any,
) -> None:
    rows, old, new = states.numpy()[:requests], old_columns.numpy(), columns.numpy()
    for row in rows[(old[rows] >= 0) & (old[rows] != new[rows])].tolist():
        for index, (address, stride) in enumerate(zip(addresses.tolist(), block_strides.tolist(), strict=True)):
            size = int(inner_sizes[index]) * int(element_bytes[index]) * max(1, int(widths[index]))
            if CONV_STATE_DIM_FIRST and widths[index]:
                size = int(row_counts[index]) * int(row_strides[index])
            blocks = table_at(tables.tolist()[int(groups[index])], row + 1, table_stride)[row]
            ctypes.memmove(address + int(blocks[new[row]]) * stride, address + int(blocks[old[row]]) * stride, size)


def nothing_was_rejected(*_: Any, **__: Any) -> None:
    """Does nothing, in the place of the kernels that count and undo rejected tokens."""
