import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels.attention import Sequences, attend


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
