"""`baton check`, and the comparison of tensors behind it."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.stages.ar.config import ArConfig
from baton.stages.ar.engine.outline import engine_problems
from tests.support.meta import stage_spec, write_hollow_safetensors
from tests.support.servers import BAGEL, MINICPM, PIPER, SMOLLM, altered_copy, check

ATTENTION = "model.language_model.layers.3.self_attn"


def test_a_hub_model_is_checked_without_its_weights(tmp_path):
    done = check(SMOLLM, "--gpus", "2x80", HF_HUB_CACHE=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("0.25 GB to download", "ar (cuda, auto)", "Every tensor is in place", "GPU 1 (80 GB): free"):
        assert words in done.stdout
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 20e6


def test_every_reason_is_told_at_once(published, tmp_path):
    def spoil(tensors):
        tensors["llm2vae.bias"] = tensors["llm2vae.bias"][1:].clone()
        del tensors["connector.fc1.bias"]

    done = check(
        altered_copy(BAGEL, tmp_path / "bagel", "ema.safetensors", spoil), published["bagel"].folder, "--gpus", 24
    )
    assert done.returncode == 1
    assert "ar: The checkpoint lacks the tensor connector.fc1.bias" in done.stdout
    assert "diffusion: The tensor llm2vae.bias has the shape [63], not [64]" in done.stdout
    assert "cannot load" in done.stderr
    assert "What would help: a GPU of" in done.stderr


def test_a_checkpoint_without_weights_cannot_load(tmp_path):
    shutil.copy(MINICPM / "config.json", tmp_path)
    done = check(tmp_path)
    assert (done.returncode, "has no weights" in done.stderr) == (1, True)


def test_an_unknown_architecture_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "architectures": ["NoSuchForCausalLM"]}')
    with pytest.raises(StartError, match="Neither Baton nor vLLM knows the architecture NoSuchForCausalLM"):
        engine_problems(stage_spec(tmp_path))


def test_the_published_minicpm_has_no_problem(published):
    assert engine_problems(stage_spec(published["minicpm"].folder)) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({f"{ATTENTION}.o_proj.weight": None}, "lacks a tensor for .*o_proj"),
        ({f"{ATTENTION}.k_proj.weight": None}, "qkv_proj.weight are incomplete"),
        ({f"{ATTENTION}.q_norm.weight": (63,)}, r"q_norm.weight of the shape \[63\]"),
        ({f"{ATTENTION}.extra.weight": (1,)}, "no place for the tensor .*extra"),
    ],
)
def test_a_wrong_tensor_of_a_class_of_vllms_own_is_named(tmp_path, change, reason):
    folder = shutil.copytree(MINICPM, tmp_path / "model")
    shapes = {name: shape for name, shape in (Checkpoint(MINICPM).shapes | change).items() if shape}
    write_hollow_safetensors(folder / "model.safetensors", shapes)
    [problem] = engine_problems(stage_spec(folder))
    assert re.search(reason, problem)


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype cannot be set"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size cannot be set"),
        ({"enable_lora": True}, "enable_lora cannot be set"),
        ({"enable_mm_embeds": True}, "enable_mm_embeds cannot be set"),
        ({"max_model_len": 10**6}, "greater than"),
        ({"allowed_local_media_path": "/"}, "would not apply"),
        ({"max_model_length": 9}, "did you mean max_model_len"),
    ],
)
def test_an_engine_option_that_would_break_the_model_is_named(engine, reason):
    with pytest.raises(StartError, match=reason):
        engine_problems(replace(stage_spec(BAGEL), section=ArConfig(engine=engine)))


def test_a_file_with_groups_is_checked_for_their_nodes():
    groups = '{"groups": {"cpu": {"stages": ["acoustic"]}, "front": {"stages": ["gateway"]}}}'
    done = check(f"speech={PIPER}", BATON_CLUSTER=groups)
    assert "Group cpu, for each replica: speech acoustic 0.4 GB" in done.stdout
    assert done.returncode == 0


def test_shared_weights_count_once_and_what_was_lowered_is_told(published):
    done = check(f"bagel={published['bagel'].folder}", "--gpus", "rtx4090", "--quantization", "int8")
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("ar (cuda, int8)", "Lowered to fit: max_model_len", "Every tensor", "bagel shared weights 14.3 GB"):
        assert words in done.stdout


def test_the_flag_for_quantization_passes_over_a_model_that_cannot_take_it():
    assert check(PIPER, "--quantization", "int8").returncode == 0


def test_a_quantisation_that_vllm_lacks_is_refused_by_name(tmp_path):
    folder = shutil.copytree(MINICPM, tmp_path / "model")
    config = Checkpoint(folder).config | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (folder / "config.json").write_text(json.dumps(config))
    done = check(folder)
    assert done.returncode == 1
    assert "quantised with bitsandbytes" in done.stdout
