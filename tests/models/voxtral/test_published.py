"""Voxtral TTS at its published sizes, on the meta device."""

import json
import shutil

import pytest
import torch

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.graphs import batch_sizes
from baton.models.voxtral.family import voice_file
from baton.models.voxtral.vocoder import VoxtralVocoder
from tests.support.meta import Watch, assert_asks_for, engine_model, write_hollow_safetensors
from tests.support.servers import VOXTRAL

STACK = {"dim": 3072, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128, "hidden_dim": 9216}


def layers(prefix, count, width, queries, keys, inner, **more):
    parts = {
        "attention_norm.weight": (width,),
        "attention.wq.weight": (queries, width),
        "attention.wk.weight": (keys, width),
        "attention.wv.weight": (keys, width),
        "attention.wo.weight": (width, queries),
        "ffn_norm.weight": (width,),
        "feed_forward.w1.weight": (inner, width),
        "feed_forward.w2.weight": (width, inner),
        "feed_forward.w3.weight": (inner, width),
    }
    return {f"{prefix}layers.{index}.{name}": shape for index in range(count) for name, shape in (parts | more).items()}


def ar_shapes():
    solver = {"norm": (3072,), "input_projection": (3072, 36), "acoustic_codebook_output": (36, 3072)}
    solver |= {
        "time_projection": (3072, 3072),
        "llm_projection": (3072, 3072),
        "semantic_codebook_output": (8320, 3072),
    }
    return {
        **layers("", 26, 3072, 4096, 1024, 9216),
        **layers("acoustic_transformer.", 3, 3072, 4096, 1024, 9216),
        **{f"acoustic_transformer.{name}.weight": shape for name, shape in solver.items()},
        "norm.weight": (3072,),
        "mm_audio_embeddings.tok_embeddings.weight": (131072, 3072),
        "mm_audio_embeddings.audio_codebook_embeddings.embeddings.weight": (9088, 3072),
    }


def acoustic_shapes():
    convs = {f"decoder_blocks.{block}": (1024, 1024, 4) for block in (2, 4, 6)}
    shapes = {
        "quantizer.semantic_codebook.embedding_sum": (8192, 256),
        "quantizer.semantic_codebook.cluster_usage": (8192,),
    }
    for name, shape in (convs | {"decoder_blocks.0": (1024, 292, 3), "output_proj": (240, 1024, 7)}).items():
        shapes[f"{name}.conv.parametrizations.weight.original0"] = (shape[0], 1, 1)
        shapes[f"{name}.conv.parametrizations.weight.original1"] = shape
    more = dict.fromkeys(
        ["attention.q_norm.weight", "attention.k_norm.weight", "attention_scale", "ffn_scale"], (1024,)
    )
    for block in (1, 3, 5, 7):
        shapes |= layers(f"decoder_blocks.{block}.", 2, 1024, 1024, 1024, 4096, **more)
    return {f"audio_tokenizer.{name}": shape for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, params = tmp_path_factory.mktemp("published"), Checkpoint(VOXTRAL).read_json("params.json")
    params |= STACK | {"n_layers": 26, "vocab_size": 131072}
    audio, codec = params["multimodal"]["audio_model_args"], params["multimodal"]["audio_tokenizer_args"]
    audio["semantic_codebook_size"] = 8192
    audio["acoustic_transformer_args"] |= STACK | {"n_layers": 3, "input_dim": 3072}
    codec |= {"dim": 1024, "head_dim": 128, "hidden_dim": 4096, "semantic_codebook_size": 8192, "semantic_dim": 256}
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copy(VOXTRAL / "tekken.json", folder)
    write_hollow_safetensors(folder / "consolidated.safetensors", ar_shapes() | acoustic_shapes())
    yield Checkpoint(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def model(checkpoint):
    with engine_model(checkpoint) as built:
        return built


def test_the_ar_stage_asks_for_exactly_its_own_tensors(checkpoint, model):
    assert len(checkpoint.shapes) == 386
    assert_asks_for(model, ar_shapes())
    model.weight_table().verify(checkpoint.shapes)


def test_the_acoustic_stage_asks_for_exactly_its_own_tensors(checkpoint):
    with torch.device("meta"):
        vocoder = VoxtralVocoder.build(checkpoint)
    assert_asks_for(vocoder, acoustic_shapes())
    vocoder.weight_table().verify(checkpoint.shapes)


def test_the_solver_is_one_graph_that_never_needs_the_host(model):
    """A meta tensor has no values, so any wait for the device, or shape that depends on data, would raise."""
    inputs = [torch.empty(5, width, device="meta") for width in (3072, 36, 1)]
    with Watch() as watch:
        assert model.solver(*inputs).shape == (5, 37)
    assert watch.devices == {"meta"}
    assert watch.rows(2 * 9216) == {2 * 5 * 3, 2 * 5}  # both branches of all requests; at the end, one token of each
    assert torch.compile(model.solver, backend="eager", fullgraph=True)(*inputs).shape == (5, 37)


def test_every_batch_has_a_graph():
    assert (batch_sizes(1), batch_sizes(6), batch_sizes(48)) == ([1], [1, 2, 4, 6], [1, 2, 4, 8, 16, 32, 48])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_voice_file_cannot_run_code_or_lie_outside_its_folder(checkpoint, model):
    (checkpoint.folder / "voice_embedding").mkdir()
    torch.save(Trap(checkpoint.folder / "sprung"), checkpoint.folder / voice_file("ar_male"))
    with pytest.raises(StartError, match=r"ar_male\.pt"):
        model._load_voice("ar_male", 17)
    assert not checkpoint.has("sprung")
    with pytest.raises(StartError, match="plain name"):
        voice_file("../other")
