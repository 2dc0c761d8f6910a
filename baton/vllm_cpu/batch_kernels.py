"""The kernels that prepare a step's inputs and record its results, as array operations.

Each takes the arguments of the Triton kernel that it replaces, and covers the kernel's whole grid in one call.
The platform refuses speculative decoding, so a request has one logit and at most one new token a step.
"""

import ctypes
from typing import Any

import numpy as np
from torch import Tensor


def table_at(address: int, rows: int, stride: int) -> np.ndarray:
    """Views a block table, which vLLM passes as a raw address with its row length but not its number of rows."""
    return np.asarray((ctypes.c_int32 * (rows * stride)).from_address(address)).reshape(rows, stride)


def _owners(query_start: Tensor, requests: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token of a step, its request's row in the batch and its index among that request's tokens."""
    starts = query_start.numpy()[: requests + 1]
    owners = np.repeat(np.arange(requests), np.diff(starts))
    return owners, np.arange(len(owners)) - starts[owners]


def apply_write(
    output: Tensor, stride: Any, rows: Tensor, starts: Tensor, contents: Tensor, ends: Tensor, groups: Any, **_: Any
) -> None:
    values, begin = contents.numpy(), 0
    for index, (row, start, end) in enumerate(zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)):
        if groups is None:
            target = output.numpy().reshape(len(output), -1)
        else:
            group = int(groups[index])
            target = table_at(output.tolist()[group], row + 1, int(stride[group]))
        target[row, start : start + end - begin] = values[begin:end]
        begin = end


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    next_stride: int,
    lookahead: int,
    states: Tensor,
    query_start: Tensor,
    all_tokens: Tensor,
    all_stride: int,
    prefill_lengths: Tensor,
    computed: Tensor,
    **_: Any,
) -> None:
    starts, tokens = query_start.tolist(), all_tokens.numpy()
    for row, state in enumerate(states.tolist()):
        done, length = int(computed[state]), int(prefill_lengths[state])
        if done < length:
            end = done + starts[row + 1] - starts[row]
            input_ids.numpy()[starts[row] : starts[row + 1]] = tokens[state, done:end]
            following = tokens[state, end : min(end + lookahead, length)]
            next_tokens.numpy()[:, state] = np.pad(following, (0, lookahead - len(following)))


def prepare_positions(
    positions: Tensor, lengths: Tensor, states: Tensor, query_start: Tensor, computed: Tensor, *_: Any, **__: Any
) -> None:
    done = computed.numpy()[states.numpy()]
    owners, offsets = _owners(query_start, len(done))
    positions.numpy()[: len(owners)] = done[owners] + offsets
    lengths.numpy()[: len(done)] = done + np.diff(query_start.numpy()[: len(done) + 1])
    lengths.numpy()[len(done) :] = 0


def prepare_rope_positions(
    positions: Tensor,
    stride: int,
    prefill_positions: Tensor,
    state_stride: int,
    axis_stride: int,
    deltas: Tensor,
    states: Tensor,
    query_start: Tensor,
    prefill_lengths: Tensor,
    indices: Tensor,
    **_: Any,
) -> None:
    state = states.numpy()[_owners(query_start, len(states))[0]]
    index = indices.numpy()[: len(state)]
    stored = prefill_positions.numpy().reshape(-1, len(positions), axis_stride)[state, :, index].T
    is_prefill = index < prefill_lengths.numpy()[state]
    positions.numpy()[:, : len(state)] = np.where(is_prefill, stored, index + deltas.numpy()[state])


def feed_sampled_tokens(
    input_ids: Tensor,
    states: Tensor,
    last_sampled: Tensor,
    query_start: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    draft_stride: int,
    logit_starts: Tensor,
    logit_rows: Tensor,
    **_: Any,
) -> None:
    state = states.numpy()
    last_rows = query_start.numpy()[1 : len(state) + 1] - 1
    logit_rows.numpy()[:] = last_rows
    decodes = lengths.numpy()[: len(state)] > prefill_lengths.numpy()[state]
    input_ids.numpy()[last_rows[decodes]] = last_sampled.numpy().ravel()[state[decodes]]


def count_sampled(
    sampled: Tensor, rejected: Tensor, lengths: Tensor, logit_starts: Tensor, states: Tensor, prefill_lengths: Tensor
) -> None:
    unfinished = lengths.numpy()[: len(states)] < prefill_lengths.numpy()[states.numpy()]
    sampled.numpy()[unfinished] = 0
    rejected.numpy()[:] = np.where(unfinished, 0, 1 - sampled.numpy())


def record_sampled_tokens(
    states: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    counts_stride: int,
    tokens: Tensor,
    tokens_stride: int,
    sampled: Tensor,
    rejected: Tensor,
    query_start: Tensor | None,
    all_tokens: Tensor,
    all_stride: int,
    totals: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    rows = np.flatnonzero(states.numpy() >= 0)
    queries = 0 if query_start is None else np.diff(query_start.numpy())[rows]
    computed.numpy()[states.numpy()[rows]] += queries - rejected.numpy()[rows]
    rows = rows[sampled.numpy()[rows] > 0]
    state, token = states.numpy()[rows], tokens.numpy()[rows, 0]
    last_sampled.numpy().ravel()[state] = token
    all_tokens.numpy()[state, totals.numpy()[state]] = token
    totals.numpy()[state] += 1
    if token_counts is not None:
        token_counts.numpy()[state, token] += 1


def gather_block_tables(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    strides: Tensor,
    block_counts: Tensor,
    capacity: int,
    requests: int,
    computed: Tensor,
    reaches: Tensor,
    block_sizes: Tensor,
    MASK_SLIDING_WINDOW: bool,
    **_: Any,
) -> None:
    """Copies the batch's rows of each block table. Later rows go stale: only a CUDA graph's padding reads them."""
    state = states.numpy()
    groups = zip(sources.tolist(), targets.tolist(), strides.tolist(), strict=True)
    for group, (source, target, stride) in enumerate(groups):
        counts = block_counts.numpy()[group, state, None]
        columns = np.arange(counts.max())
        is_live = columns < counts
        if MASK_SLIDING_WINDOW and (reach := int(reaches[group])) > 0:
            is_live &= columns >= (computed.numpy()[state, None] - reach).clip(0) // int(block_sizes[group])
        blocks = table_at(source, capacity, stride)[state, : len(columns)]
        table_at(target, requests, stride)[:, : len(columns)] = blocks * is_live


def compute_slots(
    capacity: int,
    states: Tensor,
    query_start: Tensor,
    positions: Tensor,
    tables: Tensor,
    strides: Tensor,
    block_sizes: Tensor,
    enabled: Tensor,
    sharded: Tensor,
    slots: Tensor,
    *_: Any,
    PAD_ID: int,
    **__: Any,
) -> None:
    state = states.numpy()[_owners(query_start, len(states))[0]]
    position = positions.numpy()[: len(state)]
    slots.numpy()[:] = PAD_ID
    groups = zip(tables.tolist(), strides.tolist(), block_sizes.tolist(), strict=True)
    for group, (table, stride, size) in enumerate(groups):
        if enabled[group]:
            blocks = table_at(table, int(state.max()) + 1, stride)[state, position // size].astype(np.int64)
            slots.numpy()[group, : len(state)] = blocks * size + position % size
