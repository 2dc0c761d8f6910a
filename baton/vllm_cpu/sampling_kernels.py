"""The kernels that turn logits into tokens, as array operations.

Each takes the arguments of the Triton kernel that it replaces. `states` maps a row of logits to its request's state.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def apply_temperature(logits: Tensor, stride: int, states: Tensor, temperatures: Tensor, *_: Any, **__: Any) -> None:
    temperature = temperatures[states]
    logits /= temperature.masked_fill(temperature == 0, 1)[:, None]


def apply_min_p(logits: Tensor, stride: int, states: Tensor, min_p: Tensor, *_: Any, **__: Any) -> None:
    logits.masked_fill_(logits < (logits.amax(1) + min_p[states].log())[:, None], -torch.inf)


def apply_penalties(
    logits: Tensor,
    stride: int,
    states: Tensor,
    drafts: Tensor,
    draft_positions: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    prompt_bits: Tensor,
    bits_stride: int,
    output_counts: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    for row, state in zip(logits.numpy(), states.tolist(), strict=True):
        counts = output_counts.numpy()[state]
        if (scale := repetition.numpy()[state]) != 1:
            seen = np.flatnonzero(_unpack(prompt_bits[state], len(row)) | (counts > 0))
            row[seen] *= np.where(row[seen] > 0, 1 / scale, scale)
        written = np.flatnonzero(counts)
        row[written] -= float(frequency[state]) * counts[written] + float(presence[state])


def apply_grammar(
    logits: Tensor, stride: int, rows: Tensor, logit_starts: Tensor, allowed_bits: Tensor, *_: Any, **__: Any
) -> None:
    for row, bits in zip(rows.tolist(), allowed_bits, strict=True):
        logits[row].masked_fill_(torch.from_numpy(~_unpack(bits, logits.shape[1])), -torch.inf)


def keep_top(
    logits: Tensor,
    stride: int,
    scratch: Tensor,
    percentiles: Tensor,
    sigmas: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    rows: int,
    vocabulary: int,
    mask_value: float,
    has_top_k: bool,
    has_top_p: bool,
    *_: Any,
) -> None:
    """Masks all but the top-k and top-p logits. It sorts only values, to find the lowest to keep. Its ties stay."""
    for index, row in enumerate(logits.numpy()):
        k = int(top_k[index]) if has_top_k else vocabulary
        p = float(top_p[index]) if has_top_p else 1
        if k < vocabulary or p < 1:
            best = np.sort(row)[: -k - 1 : -1]
            mass = np.exp(best - best[0]).cumsum(dtype=np.float64)
            last = min(int(np.searchsorted(mass, p * mass[-1])), len(best) - 1) if p < 1 else -1
            row[row < best[last]] = mask_value


def sample(
    winners: Tensor, winners_stride: int, scores: Tensor, *arguments: Any, APPLY_TEMPERATURE: bool, **_: Any
) -> None:
    """Puts each row's token in the first column of `winners`, where `pick_winner` looks."""
    logits, _stride, _bias, _bias_stride, states, seeds, positions, temperatures, _vocabulary = arguments[-9:]
    for index, (row, state) in enumerate(zip(logits.float().numpy(), states.tolist(), strict=True)):
        temperature = float(temperatures[state])
        candidates = np.flatnonzero(row > -np.inf) if temperature else ()
        if len(candidates) == 0:
            winners[index, 0] = int(row.argmax())
            continue
        noise = gumbel_noise(int(seeds[state]), int(positions[index]), np.asarray(candidates))
        scaled = row[candidates] / temperature if APPLY_TEMPERATURE else row[candidates]
        winners[index, 0] = int(candidates[(scaled + noise).argmax()])


def pick_winner(
    winners: Tensor, stride: int, scores: Tensor, scores_stride: int, tokens: Tensor, *_: Any, **__: Any
) -> None:
    tokens.copy_(winners[:, 0])


def gumbel_noise(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    """Noise from the 32-bit MurmurHash3 of seed, position and token, as on a GPU, so a seed means the same on both."""
    state = np.zeros(1, np.uint32)
    words = np.array([[seed & 0xFFFFFFFF], [seed >> 32 & 0xFFFFFFFF], [position]], np.uint32)
    for word in (*words, tokens.astype(np.uint32)):
        state = _rotate(state ^ _rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    uniform = np.minimum((state.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def list_scored_tokens(
    tokens: Tensor,
    stride: int,
    is_valid: Tensor,
    valid_stride: int,
    sampled: Tensor,
    likeliest: Tensor,
    likeliest_stride: int,
    states: Tensor,
    named_counts: Tensor,
    named: Tensor,
    named_stride: int,
    NUM_TOPK: int,
    **_: Any,
) -> None:
    """Lists each row's sampled token, and then those that its request has named, or else the likeliest."""
    for row, state in enumerate(states.tolist()):
        others = named[state, : named_counts[state]] if named_counts[state] else likeliest[row, :NUM_TOPK]
        tokens[row, 0], tokens[row, 1 : 1 + len(others)] = sampled[row], others
        is_valid[row, : 1 + len(others)] = True


def token_logprobs(logprobs: Tensor, logits: Tensor, stride: int, tokens: Tensor, *_: Any, **__: Any) -> None:
    logprobs.copy_(logits.float().log_softmax(1).gather(1, tokens))


def token_ranks(ranks: Tensor, logits: Tensor, stride: int, tokens: Tensor, *_: Any, **__: Any) -> None:
    ranks.copy_((logits >= logits.gather(1, tokens.long()[:, None])).sum(1))


def count_nans(logits: Tensor, stride: int, counts: Tensor, *_: Any, **__: Any) -> None:
    counts.copy_(torch.from_numpy(np.isnan(logits.float().numpy()).sum(1)))


def _rotate(words: np.ndarray, bits: int) -> np.ndarray:
    return words << bits | words >> 32 - bits


def _unpack(words: Tensor, count: int) -> np.ndarray:
    return np.unpackbits(words.numpy().view(np.uint8), count=count, bitorder="little").view(bool)
