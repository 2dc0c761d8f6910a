"""The tensors of Voxtral-4B-TTS, restated from its sizes."""

import json
import shutil

from baton.models.checkpoint import Checkpoint
from tests.support.meta import write_hollow_safetensors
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


def write(folder):
    params = Checkpoint(VOXTRAL).read_json("params.json")
    params |= STACK | {"n_layers": 26, "vocab_size": 131072}
    audio, codec = params["multimodal"]["audio_model_args"], params["multimodal"]["audio_tokenizer_args"]
    audio["semantic_codebook_size"] = 8192
    audio["acoustic_transformer_args"] |= STACK | {"n_layers": 3, "input_dim": 3072}
    codec |= {"dim": 1024, "head_dim": 128, "hidden_dim": 4096, "semantic_codebook_size": 8192, "semantic_dim": 256}
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copy(VOXTRAL / "tekken.json", folder)
    write_hollow_safetensors(folder / "consolidated.safetensors", ar_shapes() | acoustic_shapes())
