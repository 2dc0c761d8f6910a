"""Pipelines and adapters from a model hub."""

import shutil
import subprocess
import sys

import pytest

from tests.deployment.hub import hub
from tests.support.pipelines import sdxl
from tests.support.servers import ENVIRONMENT

FETCH = """
from baton.models.hub.single_file import fetch_file
from baton.models.hub.source import fetch_checkpoint

print(len(fetch_checkpoint("some/pipeline").shapes))
print(fetch_file("some/one").read_text(), fetch_file("some/two/b.safetensors").read_text())
fetch_file("some/two")
"""


@pytest.fixture
def repositories(folder_of, tmp_path):
    """The pipeline has what SDXL's own repository has: each network twice, a spare VAE, and all in a single file."""
    pipeline = shutil.copytree(folder_of(sdxl), tmp_path / "pipeline")
    for file in [*pipeline.glob("*/*.safetensors")]:
        shutil.copy(file, file.with_suffix(".fp16.safetensors"))
    shutil.copytree(pipeline / "vae", pipeline / "vae_1_0")
    (pipeline / "whole.safetensors").write_text("for other programs")
    for name, files in {"one": "a", "two": "ab"}.items():
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / f"{file}.safetensors").write_text(file)
    return {f"some/{name}": tmp_path / name for name in ("pipeline", "one", "two")}


def test_only_what_is_read_is_fetched_and_it_is_found_again_offline(repositories, tmp_path):
    with hub("127.0.0.1", repositories) as url:
        environment = ENVIRONMENT | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        online, offline = (
            subprocess.run([sys.executable, "-c", FETCH], capture_output=True, text=True, env=environment | more)
            for more in ({}, {"HF_HUB_OFFLINE": "1"})
        )
    assert online.stdout.endswith("\na b\n"), online.stderr
    assert offline.stdout == online.stdout, offline.stderr
    assert "has 2 safetensors files. Name one, as in some/two/a.safetensors" in online.stderr
    fetched = (tmp_path / "cache").glob("*pipeline/snapshots/**/*.safetensors")
    assert sorted(file.parent.name for file in fetched) == ["text_encoder", "text_encoder_2", "unet", "vae"]
