"""Each override against the Triton kernel that it replaces, run by Triton's interpreter on the same arguments."""

import importlib
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from vllm.triton_utils.dispatcher import KernelOverride
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu import shm  # noqa: F401  # gives vLLM's buffers their CPU form
from vllm.v1.worker.gpu import block_table, input_batch
from vllm.v1.worker.gpu.mm import rope
from vllm.v1.worker.gpu.sample import gumbel, logprob, min_p, penalties

from baton.vllm_cpu import sampling_kernels
from baton.vllm_private import REPLACED_KERNELS

CPU, VOCABULARY = torch.device("cpu"), 1500
STATES = torch.tensor([3, 0, 2])


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def logits():
    return 3 * torch.randn(3, VOCABULARY)


def one_step():
    """Three requests: one decodes, one ends its prefill, one is in the middle of it."""
    tokens, counts = (
        torch.randint(VOCABULARY, (4, 40), dtype=torch.int32),
        torch.zeros(4, VOCABULARY, dtype=torch.int32),
    )
    starts, logit_starts = ints(0, 1, 6, 10), ints(0, 1, 2, 3)
    computed, prefill, totals = ints(4, 0, 16, 11), ints(9, 0, 30, 7), ints(9, 0, 30, 12)
    last, following = torch.arange(4).view(4, 1), torch.ones(1, 4, dtype=torch.int32)
    ids, positions, lengths = torch.zeros(16, dtype=torch.int32), torch.zeros(16, dtype=torch.int64), ints(9, 9, 9, 9)
    input_batch.prepare_prefill_inputs(ids, following, STATES, starts, tokens, prefill, computed)
    input_batch.prepare_pos_seq_lens(STATES, starts, computed, positions, lengths)
    rows = input_batch.combine_sampled_and_draft_tokens(
        ids, STATES, last, starts, lengths, prefill, torch.zeros(4, 0, dtype=torch.int64), logit_starts, 3
    )
    sampled, rejected = input_batch.get_num_sampled_and_rejected(ints(1, 1, 1), lengths, logit_starts, STATES, prefill)
    new = torch.tensor([[7], [8], [9]])
    input_batch.post_update(STATES, computed, last, counts, new, sampled, rejected, starts, tokens, totals)
    return ids, following, positions, lengths, rows, sampled, rejected, computed, last, counts, tokens, totals


def tables(groups):
    blocks = block_table.BlockTables([4, 8][:groups], 4, 16, [8, 4][:groups], CPU, sliding_window_reach=[0, 3][:groups])
    for state, count in zip(STATES.tolist(), (3, 2, 4), strict=True):
        blocks.append_block_ids(
            state, [(10 * state + np.arange(count) + group).tolist() for group in range(groups)], True
        )
    blocks.apply_staged_writes()
    gathered = blocks.gather_block_tables(STATES, 3, num_computed_tokens=ints(4, 0, 12, 11))
    positions = torch.tensor([11, 4, 5, 6, 12, 13])
    return *gathered, blocks.compute_slot_mappings(STATES, ints(0, 1, 4, 6), positions, 8)


def rope_positions():
    state = rope.RopeState(3, 4, 8, 12, CPU)
    state.prefill_positions.gpu.random_(99)
    state.prefill_delta.np[:] = [-3, 0, -1, -5]
    state.prefill_delta.copy_to_uva()
    state.prepare_positions(STATES, ints(0, 1, 4, 6), ints(7, 0, 11, 9), torch.tensor([11, 4, 5, 6, 2, 3]))
    return (state.get_positions(6),)


def sampling():
    temperatures, seeds = torch.tensor([0.7, 1, 0, 2]), torch.tensor([-5, 0, 1, 2**40 + 3])
    scores, drawn = logits(), []
    gumbel.apply_temperature(scores, STATES, temperatures)
    min_p.apply_min_p(scores, STATES, torch.tensor([0.01, 0, 0.5, 0]))
    for position in range(4):
        drawn.append(gumbel.gumbel_sample(scores, STATES, temperatures, seeds, STATES + position, False, False))
    return scores, *drawn


def scoring():
    result = logprob.compute_topk_scores(logits(), 2, torch.tensor([5, 6, 7]))
    return result.logprobs, result.selected_token_ranks


def penalising():
    scores, bits = logits(), torch.randint(-(2**31), 2**31, (4, 47), dtype=torch.int32)
    scales = torch.tensor([[1.3, 1, 1, 0.8], [0, 0, 0.5, 0.1], [0.2, 0, 0, -1]])
    counts = torch.randint(3, (4, VOCABULARY), dtype=torch.int32)
    penalties.apply_penalties(scores, STATES, ints(0, 0, 0), ints(0, 0, 0), *scales, bits, counts)
    return (scores,)


@pytest.mark.parametrize(
    "run",
    [one_step, lambda: tables(1), lambda: tables(2), rope_positions, sampling, scoring, penalising],
    ids=["step", "table", "tables", "rope", "sampling", "scoring", "penalties"],
)
def test_an_override_gives_what_its_kernel_gives(run, monkeypatch):
    torch.manual_seed(0)
    expected = run()
    for path, name in REPLACED_KERNELS.items():
        if name.startswith("state_kernels"):
            continue
        override = resolve_name(f"baton.vllm_cpu.{name}")
        module, name = importlib.import_module(path.rpartition(".")[0]), path.rpartition(".")[2]
        monkeypatch.setattr(module, name, KernelOverride(getattr(module, name), override))
    torch.manual_seed(0)
    torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize("top_k", [None, ints(1, 50, VOCABULARY)])
@pytest.mark.parametrize("top_p", [None, torch.tensor([0.9, 1, 0.3])])
def test_top_k_and_top_p_keep_what_vllms_torch_version_keeps(top_k, top_p):
    torch.manual_seed(0)
    scores = logits()
    expected = topk_topp_sampler.apply_top_k_top_p_pytorch(scores.clone(), top_k, top_p)
    flags = (top_k is not None, top_p is not None)
    sampling_kernels.keep_top(scores, 0, None, None, None, top_k, top_p, 3, VOCABULARY, -torch.inf, *flags)
    assert torch.equal(scores, expected)
