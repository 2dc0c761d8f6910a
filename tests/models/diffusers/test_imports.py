import subprocess
import sys

import pytest

HIDE = "from baton.processes import hide_gpu_packages; hide_gpu_packages()"


@pytest.mark.slow
@pytest.mark.parametrize("before", [f"import diffusers; {HIDE}", f"{HIDE}; import diffusers"], ids=["late", "early"])
def test_a_pipeline_imports_whenever_the_packages_for_gpus_are_hidden(before):
    program = f"{before}; print(diffusers.ZImagePipeline.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("ZImagePipeline\n")
