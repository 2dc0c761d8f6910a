"""Voxtral TTS at its published sizes with random weights, for `baton bench`."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from baton.models.checkpoint import Checkpoint
from baton.models.nn.network import fill_at_random, tune
from baton.models.vocoder import Stream
from baton.models.voxtral.family import Voxtral, voice_file
from baton.models.voxtral.sizes import SPECIAL_CODES, CodecSizes, CodeSizes, Level, Sizes, StackSizes
from baton.models.voxtral.vocoder import VoxtralVocoder

STACK = StackSizes(26, 3072, 9216, heads=32, kv_heads=8, head_size=128, eps=1e-5)
CODES = CodeSizes(semantic=8192, acoustic=36, levels=21)
CODEC = CodecSizes(
    StackSizes(0, 1024, 4096, heads=8, kv_heads=8, head_size=128, eps=1e-2),
    qk_eps=1e-6,
    semantic_width=256,
    patch=240,
    patch_kernel=7,
    sample_rate=24000,
    encoder=(),
    decoder=(Level(3, 1, 2, 2), Level(4, 2, 2, 4), Level(4, 2, 2, 8), Level(4, 2, 2, 16)),
)
BACKBONE_LAYERS, SOLVER_LAYERS = 6, 2  # of 26 and 3
STREAMS, FRAMES = 32, 16


def decoding_pass(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Returns a function that decodes the largest chunk of each of 32 streams, and its FLOPs.

    It runs in float32 whatever `dtype` is, as the acoustic stage does.
    """
    with torch.device("meta"):
        vocoder = VoxtralVocoder(Sizes(STACK, 131072, 1e6, STACK, 7, CODES, CODEC, voices=()))
    fill_at_random(vocoder.allocate(device, torch.float32))
    vocoder.prepare()
    chunks = list(torch.randint(CODES.levels, (STREAMS, FRAMES, 1 + CODES.acoustic)) + SPECIAL_CODES)
    with FlopCounterMode(display=False) as counter:
        vocoder.decode([Stream()], chunks[:1])
    tune(vocoder)
    return lambda: vocoder.decode([Stream() for _ in chunks], chunks), STREAMS * counter.get_total_flops()


def widen(folder: Path) -> None:
    """Gives a miniature the published widths with few layers, and random voices of that width."""
    params = Checkpoint(folder).read_json("params.json")
    voices = Voxtral(Checkpoint(folder)).voice_items
    audio = params["multimodal"]["audio_model_args"]
    codec = params["multimodal"]["audio_tokenizer_args"]
    params |= _arguments(STACK) | {"n_layers": BACKBONE_LAYERS}
    audio["semantic_codebook_size"] = CODES.semantic
    audio["acoustic_transformer_args"] |= _arguments(STACK) | {"n_layers": SOLVER_LAYERS, "input_dim": STACK.width}
    codec |= _arguments(CODEC.stack) | {"semantic_codebook_size": CODES.semantic, "semantic_dim": CODEC.semantic_width}
    (folder / "params.json").write_text(json.dumps(params))
    for name, item in voices.items():
        torch.save(torch.randn(item.length, STACK.width), folder / voice_file(name))


def frame_weights(family: Voxtral) -> int:
    """How many weights one frame reads: the backbone's layers once, and the solver's at each of its steps."""
    sizes = family.sizes
    heads = sizes.backbone.width * (sizes.codes.head_rows + sizes.solver.width)
    return _weights(sizes.backbone) + heads + sizes.solver_steps * _weights(sizes.solver)


def _weights(stack: StackSizes) -> int:
    return stack.layers * stack.width * (2 * (stack.heads + stack.kv_heads) * stack.head_size + 3 * stack.mlp_width)


def _arguments(stack: StackSizes) -> dict[str, int]:
    """A stack's widths under the names that `params.json` has for them."""
    heads = {"n_heads": stack.heads, "n_kv_heads": stack.kv_heads, "head_dim": stack.head_size}
    return {"dim": stack.width, "hidden_dim": stack.mlp_width, **heads}
