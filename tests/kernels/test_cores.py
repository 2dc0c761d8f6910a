from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from baton.kernels.cores import Cores


@pytest.mark.parametrize(("others", "share"), [([], 8), ([8], 4), ([1], 7), ([8, 8, 8], 2), ([1, 2], 5), ([8] * 9, 1)])
def test_a_step_takes_the_cores_that_others_leave_and_at_least_an_equal_share(others, share, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before, own = torch.get_num_threads(), Cores(8, total=8)
    with ExitStack() as stack:
        for most in others:
            thread = stack.enter_context(ThreadPoolExecutor(1))
            thread.submit(stack.enter_context, Cores(most, total=8).working()).result()
        with own.working():
            assert torch.get_num_threads() == share
    with own.working():
        assert torch.get_num_threads() == 8
    torch._C.set_num_threads(before)
