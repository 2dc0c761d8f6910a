"""MiniCPM-V 4.6 at its published sizes, with the tensors that transformers gives it."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.models.checkpoint import Checkpoint
from tests.support.meta import write_hollow_safetensors
from tests.support.servers import MINICPM


def write(folder):
    shutil.copytree(MINICPM, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    config = Checkpoint(MINICPM).config | {"insert_layer_id": 6}
    vision, text = config["vision_config"], config["text_config"]
    vision |= {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    text |= {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256, "num_attention_heads": 8}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "vocab_size": 248094}
    text |= {"num_hidden_layers": 24, "layer_types": text["layer_types"] * 6}
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    write_hollow_safetensors(folder / "model.safetensors", {name: one.shape for name, one in model.named_parameters()})
