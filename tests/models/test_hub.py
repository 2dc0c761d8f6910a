import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.errors import StartError
from baton.models.checkpoint import INDEX
from baton.models.hub import source


def test_a_download_removes_only_the_partial_files_that_nobody_writes_to(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "hf_hub_download", lambda *_, **__: None)
    (blobs := tmp_path / "blobs").mkdir()
    for name in ("old.incomplete", "growing.incomplete", "old"):
        (blobs / name).touch()
        if name.startswith("old"):
            os.utime(blobs / name, (0, 0))
    source.Source(tmp_path / "snapshots/commit/en/voice", "a/b", "commit", {"en/voice/x": 1}, "en/voice/").download()
    assert {file.name for file in blobs.iterdir()} == {"growing.incomplete", "old"}


def test_a_download_that_the_disk_cannot_hold_is_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "hf_hub_download", pytest.fail)
    free, folder = shutil.disk_usage(tmp_path).free, tmp_path / "snapshots" / "commit"
    folder.mkdir(parents=True)
    with pytest.raises(StartError, match="set HF_HOME"):
        source.Source(folder, "a/b", "commit", {"weights": 2 * free}).download()
    each = source.Source(folder, "a/b", "commit", {"weights": 2 * free // 3})
    source.check_disk([each])
    with pytest.raises(StartError, match="set HF_HOME"):
        source.check_disk([each, each])


def with_a_fine_tune(folder, is_indexed):
    """The fine-tune's tensor has 2 values, and the base model's 1."""
    files = {
        "ema.safetensors": {"w": np.ones(1)},
        "ae.safetensors": {"v": np.ones(1)},
        "model.safetensors": {"w": np.ones(2)},
    }
    for name, tensors in files.items():
        save_file(tensors, folder / name)
    if is_indexed:
        (folder / INDEX).write_text(json.dumps({"weight_map": {"w": "ema.safetensors", "v": "ae.safetensors"}}))
    return folder


@pytest.mark.parametrize("is_indexed", [False, True])
def test_of_two_files_that_hold_one_tensor_the_user_must_choose(tmp_path, is_indexed):
    folder = with_a_fine_tune(tmp_path, is_indexed)
    with pytest.raises(StartError, match=r"ema\.safetensors and model\.safetensors both hold w.*MODEL/model"):
        assert source.fetch_checkpoint(str(folder)).shapes
    for name, size in (("ema", 1), ("model", 2)):
        assert source.fetch_checkpoint(f"{folder}/{name}.safetensors").shapes == {"v": (1,), "w": (size,)}
    with pytest.raises(StartError, match="no readable file of weights called other"):
        source.locate(f"{folder}/other.safetensors")


def test_rivals_on_the_hub_are_found_before_the_download(tmp_path, monkeypatch):
    (folder := tmp_path / "snapshots" / "commit").mkdir(parents=True)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": "ema.safetensors"}}))
    missing = {"ema.safetensors": 8, "model.safetensors": 8}
    monkeypatch.setattr(source, "_find", lambda *_: source.Source(folder, "a/b", "commit", missing))
    monkeypatch.setattr(source.Source, "_header", lambda *_: {"w": {}})
    with pytest.raises(StartError, match="both hold w"):
        source.locate("a/b")
    chosen = source.locate("a/b/model.safetensors")
    assert (chosen.missing, chosen.cache) == ({"model.safetensors": 8}, tmp_path)
    assert [link.readlink() for link in chosen.folder.iterdir()] == [folder / "model.safetensors"]
