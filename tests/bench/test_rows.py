import pytest

from baton.bench.report import run_benchmarks
from baton.bench.rows import Row, compare
from baton.errors import StartError


def test_a_row_has_the_medians_their_ratio_and_the_spread_of_the_rounds():
    ours, baseline = iter([4, 9, 6]), iter([2, 3, 4])
    assert compare("name", "unit", ours.__next__, baseline.__next__) == Row("name", 6, 3, 2, "unit", spread=1.5)


def test_an_unknown_benchmark_lists_the_known():
    with pytest.raises(StartError, match=r"denoise, .*chat-1, chat-16"):
        run_benchmarks(["nothing"], as_json=False)
