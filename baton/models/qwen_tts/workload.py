"""Qwen3-TTS 1.7B at its published width with random weights, for `baton bench`."""

import json
from pathlib import Path

from baton.models.checkpoint import Checkpoint
from baton.models.qwen_tts.family import QwenTts
from baton.models.qwen_tts.sizes import CODEC, Stack

HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
TALKER = {"hidden_size": 2048, "intermediate_size": 6144, "text_hidden_size": 2048, "vocab_size": 3072, **HEADS}
PREDICTOR = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 2048, **HEADS}
# Of 28. The predictor keeps all 5, or a CPU's cache would hold more of it than of the real one.
TALKER_LAYERS, PREDICTOR_LAYERS, GROUPS = 6, 5, 16


def widen(folder: Path) -> None:
    """Gives a miniature's talker and predictor the published widths, and voices of its own."""
    config, codec = Checkpoint(folder).config, Checkpoint(folder / CODEC).config
    talker = config["talker_config"]
    talker |= TALKER | {"num_hidden_layers": TALKER_LAYERS, "num_code_groups": GROUPS, "codec_eos_token_id": 2150}
    talker["code_predictor_config"] |= PREDICTOR | {"num_hidden_layers": PREDICTOR_LAYERS}
    codec["decoder_config"] |= {"codebook_size": PREDICTOR["vocab_size"], "num_quantizers": GROUPS}
    (folder / "config.json").write_text(json.dumps(config | {"tts_model_type": "custom_voice"}))
    (folder / CODEC / "config.json").write_text(json.dumps(codec))


def frame_weights(family: QwenTts) -> int:
    """How many weights one frame reads: the talker's once, and the predictor's for each code but the first."""
    talker, predictor = family.talker, family.talker.code_predictor_config
    around_talker = talker.text_hidden_size**2 + talker.hidden_size * (talker.text_hidden_size + talker.vocab_size)
    around_predictor = predictor.hidden_size * (talker.hidden_size + predictor.vocab_size)
    return _weights(talker) + around_talker + (talker.num_code_groups - 1) * (_weights(predictor) + around_predictor)


def _weights(stack: Stack) -> int:
    attention = 2 * (stack.num_attention_heads + stack.num_key_value_heads) * stack.head_dim
    return stack.num_hidden_layers * stack.hidden_size * (attention + 3 * stack.intermediate_size)
