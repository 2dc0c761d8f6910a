"""Qwen3-TTS 1.7B at its published sizes, on the meta device."""

import hashlib
import json

import pytest
import torch

from baton.models.checkpoint import Checkpoint
from baton.models.qwen_tts.vocoder import QwenTtsVocoder
from baton.stages.inspection import inspect
from tests.models.qwen_tts.cases import copy_as
from tests.support.meta import Watch, engine_model, stage_spec, write_hollow_safetensors

HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
TALKER = {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 3072}
TEXT = {"text_hidden_size": 2048, "text_vocab_size": 151936}
PREDICTOR = {"num_hidden_layers": 5, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 2048}
CODEC = {"num_hidden_layers": 8, "hidden_size": 512, "head_dim": 64, "codebook_size": 2048}
DECODER = {"latent_dim": 1024, "codebook_dim": 512, "decoder_dim": 1536, "intermediate_size": 1024}
ENCODER = {"codebook_dim": 256, "vector_quantization_hidden_dimension": 256, "intermediate_size": 2048}
# How many tensors the published files have with each beginning, and a digest of their names and shapes.
PUBLISHED = {
    "talker.": (404, "019ea210cdaed90b"),
    "speech_tokenizer.encoder.": (225, "c29e1077a866ce23"),
    "speech_tokenizer.decoder.": (269, "5c6328ca9470d02c"),  # without two projections that only training uses
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_as("base", tmp_path_factory.mktemp("published") / "checkpoint")
    config, codec = Checkpoint(folder).config, Checkpoint(folder / "speech_tokenizer").config
    config["speaker_encoder_config"] = {"enc_dim": 2048}
    config["talker_config"] |= HEADS | TALKER | TEXT
    config["talker_config"]["code_predictor_config"] |= HEADS | PREDICTOR
    codec["decoder_config"] |= CODEC | DECODER | {"num_attention_heads": 16, "num_key_value_heads": 16}
    codec["encoder_config"] |= CODEC | ENCODER | {"num_attention_heads": 8, "num_key_value_heads": 8}
    codec["encoder_config"] |= {"num_filters": 64, "upsample_groups": 512}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "speech_tokenizer/config.json").write_text(json.dumps(codec))
    return folder


@pytest.fixture(scope="module")
def talker(folder):
    with engine_model(Checkpoint(folder)) as built:
        return built


@pytest.fixture(scope="module")
def shapes(folder, talker):
    with torch.device("meta"):
        vocoder = QwenTtsVocoder.build(Checkpoint(folder))
    return {name: slot.shape for part in (talker, vocoder) for name, slot in part.weight_table().slots.items()}


@pytest.mark.parametrize("beginning", PUBLISHED)
def test_the_stages_ask_for_the_published_tensors(shapes, beginning):
    asked = sorted(item for item in shapes.items() if item[0].startswith(beginning))
    assert (len(asked), hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]) == PUBLISHED[beginning]


def test_a_check_builds_both_stages_and_names_a_missing_tensor(folder, shapes):
    of_codec = {name.partition(".")[2]: shapes[name] for name in shapes if name.startswith("speech_tokenizer.")}
    del of_codec["decoder.pre_conv.conv.bias"]
    write_hollow_safetensors(folder / "speech_tokenizer/model.safetensors", of_codec)
    others = {name: shapes[name] for name in shapes if not name.startswith("speech_tokenizer.")}
    write_hollow_safetensors(folder / "model.safetensors", others)
    findings = inspect([stage_spec(folder, stage) for stage in ("ar", "acoustic")])
    assert findings.problems == [
        "acoustic: The checkpoint lacks the tensor speech_tokenizer.decoder.pre_conv.conv.bias"
    ]
    assert not findings.doubts


def test_the_predictor_never_needs_the_host(talker):
    """A meta tensor has no values, so any wait for the device, or shape that depends on data, would raise."""
    kinds = [
        (2048, talker.predictor.table.dtype),
        (3072, torch.bool),
        (3072, torch.bool),
        (7, torch.float32),
        (16, torch.float32),
    ]
    with torch.no_grad(), Watch() as watch:
        codes = talker.predictor(*(torch.empty(5, width, dtype=dtype, device="meta") for width, dtype in kinds))
    assert (codes.shape, watch.devices) == ((5, 16), {"meta"})
