from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.forward_context import override_forward_context

from baton.kernels.native import library
from baton.vllm_cpu.attention import SdpaAttention
from baton.vllm_cpu.attention_plan import Batch
from baton.vllm_cpu.graphs import check_graph_inputs

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 8, 4
REQUESTS = [(1, 9), (1, 30), (1, 400), (7, 20), (12, 12), (1, 1)]  # new tokens, all tokens
SPANS = {3: [(10, 16)], 4: [(1, 3), (4, 9)]}


def plainly(query, index, keys, values, spans, sliding_window=None, logits_soft_cap=None, alibi_slopes=None):
    last = max([index, *(closing for opening, closing in spans if opening <= index <= closing)])
    seen = torch.arange(max(0, index + 1 - (sliding_window or len(keys))), last + 1)
    keys, values = (part[seen].repeat_interleave(HEADS // KV_HEADS, 1) for part in (keys, values))
    scores = torch.einsum("hd,khd->hk", query, keys) * 0.3
    scores = logits_soft_cap * (scores / logits_soft_cap).tanh() if logits_soft_cap else scores
    scores = scores + torch.tensor(alibi_slopes or [0.0])[:, None] * (seen - index)
    return torch.einsum("hk,khd->hd", scores.softmax(1), values)


def batch_of(requests):
    counts, lengths = np.array(requests, np.int32).T.copy()
    blocks = np.random.default_rng(0).permutation(600).reshape(6, 100).astype(np.int32)
    return Batch(np.append(0, counts.cumsum()).astype(np.int32), lengths, blocks, BLOCK, SPANS)


@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 5}, {"logits_soft_cap": 1.5}, {"alibi_slopes": [0.5, 0.25, 0.1, 0.01]}], ids=str
)
@pytest.mark.parametrize("has_compiler", [True, False])
def test_paged_attention_equals_the_formula(options, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(library, "library", lambda: None)
    torch.manual_seed(0)
    attention, batch = SdpaAttention(HEADS, SIZE, 0.3, KV_HEADS, **options), batch_of(REQUESTS)
    cache = torch.full((600, BLOCK, KV_HEADS, 2 * SIZE), torch.nan).transpose(1, 2)
    queries, expected = torch.randn(int(batch.starts[-1]), HEADS, SIZE), []
    for request, (new, length) in enumerate(REQUESTS):
        keys, values = torch.randn(2, length, KV_HEADS, SIZE)
        slots = [int(batch.blocks[request, token // BLOCK]) * BLOCK + token % BLOCK for token in range(length)]
        attention.do_kv_cache_update(None, keys, values, cache, torch.tensor(slots))
        for index in range(length - new, length):
            expected.append(plainly(queries[len(expected)], index, keys, values, SPANS.get(request, ()), **options))
    output = attention.forward(None, queries, None, None, cache, batch, torch.empty_like(queries))
    torch.testing.assert_close(output, torch.stack(expected))


def test_decodes_share_a_call_unless_one_is_far_longer():
    assert [group.requests for group in batch_of(REQUESTS).decodes(None)] == [1, 3]


def test_a_decode_step_must_use_the_buffers_that_a_graph_would_have_captured():
    kept = torch.zeros(8)
    state = SimpleNamespace(prepare_dummy_inputs=lambda requests, tokens: {"positions": kept[:tokens]})
    with override_forward_context(SimpleNamespace(attn_metadata={"layer": batch_of(REQUESTS[:2])})):
        check_graph_inputs(state, None, (), {"positions": kept[:2]})
        for inputs in ({"positions": torch.zeros(2)}, {"positions": kept[:2], "routing": object()}):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                check_graph_inputs(state, None, (), inputs)
