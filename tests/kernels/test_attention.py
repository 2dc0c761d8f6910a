import ast
from importlib.metadata import distribution

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from baton.kernels import attention
from baton.kernels.attention import Sequences, attend
from baton.kernels.foreign_attention import native_attention


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 4), st.lists(st.integers(1, 9), max_size=3)), min_size=1, max_size=5))
def test_reading_runs_where_they_lie_equals_joining_them(sequences):
    torch.manual_seed(0)
    lengths = [length for length, _ in sequences]
    queries, (keys, values) = 3 * torch.randn(sum(lengths), 6, 8), torch.randn(2, sum(lengths), 2, 8)
    runs = [[torch.randn(rows, 2, 16) for rows in its_own] for _, its_own in sequences]
    views = [[run.transpose(0, 1)[None].chunk(2, -1) for run in its_own] for its_own in runs]
    parts = zip(queries.split(lengths), torch.cat([keys, values], -1).split(lengths), runs, strict=True)
    joined = [attend(asking, *torch.cat([*context, own]).chunk(2, -1)) for asking, own, context in parts]
    attended = Sequences.of(lengths, queries).attend_with_context(queries, keys, values, views)
    torch.testing.assert_close(attended, torch.cat(joined))


def test_flash_attention_3_is_called_as_vllm_declares_it(monkeypatch):
    """The kernel needs a GPU, so plain arithmetic stands behind the installed function's parameters."""
    file = distribution("vllm").locate_file("vllm/vllm_flash_attn/flash_attn_interface.py")
    [declared] = [
        one for one in ast.parse(file.read_text()).body if getattr(one, "name", "") == "flash_attn_varlen_func"
    ]
    names, calls = [one.arg for one in declared.args.args], []

    def kernel(*arguments, **options):
        given = dict(zip(names, arguments, strict=False)) | options
        calls.append(given)
        asking, asked = (given[f"cu_seqlens_{side}"].diff().tolist() for side in "qk")
        assert (given["max_seqlen_q"], given["max_seqlen_k"]) == (max(asking), max(asked))
        keys, values = (given[name].repeat_interleave(3, 1) for name in "kv")
        sees = torch.block_diag(*map(torch.ones, asking, asked)).bool()
        scores = (torch.einsum("qhc,khc->hqk", given["q"], keys) / 8**0.5).masked_fill(~sees, -torch.inf)
        return torch.einsum("hqk,khc->qhc", scores.softmax(2), values), scores.logsumexp(2)

    queries, (keys, values) = torch.randn(5, 6, 8), torch.randn(2, 5, 2, 8)
    contexts = [[torch.randn(1, 2, rows, 16).chunk(2, -1) for rows in runs] for runs in ([4, 7], [])]
    expected = Sequences.of([2, 3], queries).attend_with_context(queries, keys, values, contexts)
    monkeypatch.setattr(attention, "_flash_3", None)
    monkeypatch.setattr(attention, "_has_flash", lambda _: True)
    attention.use_flash_3(kernel)
    attended = Sequences.of([2, 3], queries).attend_with_context(queries, keys, values, contexts)
    torch.testing.assert_close(attended, expected)
    assert [(one["fa_version"], one["return_softmax_lse"], one.keys() <= {*names}) for one in calls] == [
        (3, True, True)
    ] * 3


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.5}, "padded", "banded"])
def test_another_library_s_attention_gives_the_same_with_our_kernel(options):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 4, 300, 16)
    masks = {"padded": torch.rand(2, 1, 1, 300) > 0.2, "banded": torch.rand(2, 1, 300, 300) > 0.2}
    options = {"attn_mask": masks[options]} if isinstance(options, str) else options
    with native_attention(queries, 300):
        ours = scaled_dot_product_attention(query=queries, key=keys, value=values, **options)
    torch.testing.assert_close(ours, scaled_dot_product_attention(queries, keys, values, **options))
