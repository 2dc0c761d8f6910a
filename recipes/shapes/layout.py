"""The model's sizes and tokenizer, and the files that make it a BAGEL checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from baton.models.bagel.names import MODEL
from baton.models.bagel.sizes import LatentSizes, Sizes, TransformerSizes, VitSizes, flux_vae
from recipes.shapes.lessons import vocabulary

# The output head is zero, and of equal logits the first wins: so a greedy chat or thought ends at once.
SPECIALS = [f"<|{name}|>" for name in ("im_end", "im_start", "vision_start", "vision_end", "vision_pad", "unknown")]
SIZES = Sizes(
    TransformerSizes(4, 160, 320, heads=5, kv_heads=5, vocabulary=128, positions=2048, rope_theta=1e6, eps=1e-6),
    VitSizes(1, 32, 32, heads=1, patch=14, side=2),
    LatentSizes(flux_vae(16, (64,) * 4, blocks=0), patch=2, side=8),
)
# The outline is settled while there is much noise, and strong guidance frays it.
DRAWING_DEFAULTS = {
    "num_inference_steps": 8,
    "timestep_shift": 10,
    "cfg_text_scale": 1.6,
    "cfg_img_scale": 1,
    "cfg_interval": [0.8, 1],
    "cfg_renorm_type": "global",
}


def make_tokenizer() -> Tokenizer:
    """Whole words, in any case."""
    words = {word: index for index, word in enumerate([*SPECIALS, *vocabulary()])}
    tokenizer = Tokenizer(models.WordLevel(words, SPECIALS[-1]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_transformer(folder: Path, tokenizer: Tokenizer, trained: Mapping[str, Tensor]) -> None:
    width, vocabulary_rows = SIZES.transformer.width, SIZES.transformer.vocabulary
    blank = trained[f"{MODEL}.embed_tokens.weight"][tokenizer.token_to_id("<|vision_pad|>")]
    tensors = {
        **trained,
        **_blind_vit(),
        "vit_pos_embed.pos_embed": blank.expand(SIZES.vit.side**2, -1),
        f"{MODEL}.norm.weight": torch.ones(width),
        "language_model.lm_head.weight": torch.zeros(vocabulary_rows, width),
    }
    write_tensors(folder / "ema.safetensors", tensors)
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIALS[0], "unk_token": SPECIALS[-1]}
    for name, content in (("config.json", _config()), ("tokenizer_config.json", described)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    save_file({name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}, path)


def _blind_vit() -> dict[str, Tensor]:
    """An edit needs only the VAE's view of its input, so every ViT token is the same blank."""
    vit, width, layer = SIZES.vit, SIZES.transformer.width, "vit_model.vision_model.encoder.layers.0"
    shapes = {
        "vit_model.vision_model.embeddings.patch_embedding": (vit.width, 3 * vit.patch**2),
        "vit_model.vision_model.post_layernorm": (vit.width,),
        **{f"{layer}.layer_norm{index}": (vit.width,) for index in (1, 2)},
        **{f"{layer}.self_attn.{part}_proj": (vit.width, vit.width) for part in ("q", "k", "v", "out")},
        f"{layer}.mlp.fc1": (vit.mlp_width, vit.width),
        f"{layer}.mlp.fc2": (vit.width, vit.mlp_width),
        "connector.fc1": (width, vit.width),
        "connector.fc2": (width, width),
    }
    return {
        "vit_model.vision_model.embeddings.position_embedding.weight": torch.zeros(vit.side**2, vit.width),
        **{f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()},
        **{f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()},
    }


def _config() -> dict[str, Any]:
    transformer, vit, latent = SIZES.transformer, SIZES.vit, SIZES.latent
    return {
        "architectures": ["BagelForConditionalGeneration"],
        "model_type": "bagel",
        "llm_config": {
            "model_type": "qwen2",
            "num_hidden_layers": transformer.layers,
            "hidden_size": transformer.width,
            "intermediate_size": transformer.mlp_width,
            "num_attention_heads": transformer.heads,
            "num_key_value_heads": transformer.kv_heads,
            "vocab_size": transformer.vocabulary,
            "max_position_embeddings": transformer.positions,
            "rope_theta": transformer.rope_theta,
            "rms_norm_eps": transformer.eps,
            "eos_token_id": 0,
            "torch_dtype": "bfloat16",
        },
        "vit_config": {
            "model_type": "siglip_vision_model",
            "num_hidden_layers": vit.layers + 1,
            "hidden_size": vit.width,
            "intermediate_size": vit.mlp_width,
            "num_attention_heads": vit.heads,
            "patch_size": vit.patch,
            "image_size": vit.patch * vit.side,
        },
        "vae_config": {"z_channels": latent.vae.channels, "downsample": latent.vae.downsampling},
        "latent_patch_size": latent.patch,
        "max_latent_size": latent.side,
        "vit_max_num_patch_per_side": vit.side,
        "writes_text": False,
        "picture_turns": 1,
        "drawing_defaults": DRAWING_DEFAULTS,
    }
