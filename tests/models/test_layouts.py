"""Checkpoints as people have them: BAGEL's fine-tunes, broken snapshots, and a hub that fails now and then."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file

from baton.errors import StartError
from baton.models.checkpoint import INDEX, Checkpoint
from baton.models.registry import locate_model, open_family
from tests.deployment.hub import COMMIT, hub
from tests.support.layouts import OLD_CONFIG, as_thinkmorph
from tests.support.servers import BAGEL, ENVIRONMENT, MAMMOTH

USUAL = open_family(Checkpoint(BAGEL))
FETCH = """
import sys, tempfile, pathlib
from baton.config import Config
from baton.launch.models import find_models
[model] = find_models(Config(models=[{"source": "a/b"}]), pathlib.Path(tempfile.mkdtemp(dir=sys.argv[1])), None)
print(model.family.title, len(model.source.download().shapes))
"""


def family_of(folder):
    return open_family(locate_model(str(folder)).download())


def write_index(folder, *files):
    (folder / INDEX).write_text(json.dumps({"weight_map": {f"tensor of {file}": file for file in files}}))


def in_shards(folder):
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for number in (0, 1):
        save_file(dict(tensors[number::2]), folder / f"model-{number}.safetensors")
    write_index(folder, "model-0.safetensors", "model-1.safetensors")


@pytest.fixture
def folder(tmp_path):
    return as_thinkmorph(tmp_path / "model")


@pytest.mark.parametrize(
    "config",
    [OLD_CONFIG, '{"name": ["BAGEL-7B-MoT"]}', None, (BAGEL / "config.json").read_text()],
    ids=["old", "valid", "none", "new"],
)
@pytest.mark.parametrize(
    "arrange",
    [lambda _: None, in_shards, lambda folder: write_index(folder, "ema.safetensors", "ae.safetensors")],
    ids=["one file", "shards", "stale index"],
)
def test_a_fine_tunes_layout_gives_the_usual_model(folder, config, arrange):
    (folder / "config.json").write_text(config) if config else (folder / "config.json").unlink()
    arrange(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    family = family_of(folder)
    assert (family.sizes, family.checkpoint.shapes) == (USUAL.sizes, USUAL.checkpoint.shapes)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@pytest.mark.parametrize("index", [(), ("model.safetensors", "ae.safetensors"), ("ema.safetensors", "ae.safetensors")])
def test_a_missing_vae_is_named_with_where_to_get_it(folder, index):
    (folder / "ae.safetensors").unlink()
    if index:
        write_index(folder, *index)
    with pytest.raises(StartError, match=r"lacks ae\.safetensors.*ByteDance-Seed/BAGEL-7B-MoT"):
        family_of(folder)


def test_a_snapshot_whose_links_dangle_says_so(tmp_path):
    (tmp_path / "config.json").symlink_to("../../blobs/abc")
    with pytest.raises(StartError, match=r"config\.json is a link to \.\./\.\./blobs/abc, which is not there"):
        family_of(tmp_path)


def test_mammothmoda2_dev_is_refused_by_name(tmp_path):
    config = Checkpoint(shutil.copytree(MAMMOTH, tmp_path / "dev")).config
    config["llm_config"] = {"model_type": "mammothmoda2_qwen3_vl"}
    (tmp_path / "dev/config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="MammothModa2-Dev"):
        family_of(tmp_path / "dev")


def fetch(url, tmp_path):
    env = ENVIRONMENT | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", FETCH, tmp_path], env=env, capture_output=True, text=True)
    assert done.stdout == f"BAGEL {len(USUAL.checkpoint.shapes)}\n", done.stderr
    return done.stderr


def test_a_hub_that_fails_once_is_asked_again_and_one_that_is_down_is_logged(folder, tmp_path):
    in_shards(folder)
    tries, is_down = Counter(), False

    def fails(method, path, headers):
        kind = ("lookup" if "/api/" in path else method, path.rpartition(".")[2], "range" in headers)
        tries[kind] += 1
        return is_down or tries[kind] == 1

    with hub("127.0.0.1", {"a/b": folder}, fails) as url:
        assert "from the cache" not in fetch(url, tmp_path)
        assert {
            ("lookup", "/api/models/a/b/revision/main", False),
            ("GET", "safetensors", True),
            ("GET", "safetensors", False),
        } <= tries.keys()
        is_down = True
        assert f"a/b is taken from the cache, at {COMMIT}" in fetch(url, tmp_path)
