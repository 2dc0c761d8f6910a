import os
import subprocess
import sys

import pytest

from baton.stages.runtime.environment import ENGINE_ON_LOOPBACK, ON_CPU, QUIET


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replayed_steps_give_the_same_tokens_and_probabilities(dtype):
    env = os.environ | QUIET | ON_CPU | ENGINE_ON_LOOPBACK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    subprocess.run([sys.executable, "-m", "tests.vllm_cpu.replaying", dtype], env=env, check=True)
