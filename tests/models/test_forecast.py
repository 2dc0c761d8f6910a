from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.models.nn.forecast import Forecaster, skipped_steps


@given(st.integers(1, 200), st.integers(1, 6), st.integers(0, 200), st.integers(0, 200))
def test_a_forecast_step_always_has_a_recent_pass_of_each_branch_before_it(steps, stride, first, last):
    guided = [first <= step <= last for step in range(steps)]
    run = sorted(set(range(steps)) - skipped_steps(guided, stride))
    assert {0, min(1, steps - 1), steps - 1} <= set(run)
    assert min(steps, 8) <= len(run) <= max(8, steps / stride + 2) + 1
    assert all(later - earlier <= stride + 1 for earlier, later in pairwise(run))
    assert all(guided[max(one for one in run if one <= step)] for step in range(steps) if guided[step])


def test_each_branch_is_extrapolated_by_itself():
    forecaster = Forecaster(frozenset({2}))
    forecaster = forecaster.with_pass(1.0, [torch.tensor(1.0)])
    forecaster = forecaster.with_pass(0.8, [torch.tensor(2.0), torch.tensor(7.0)])
    torch.testing.assert_close(torch.stack(forecaster.velocities(0.5, 2)), torch.tensor([3.5, 7.0]))
