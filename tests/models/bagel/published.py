"""The tensors of BAGEL-7B-MoT, restated from its sizes."""

import json
import shutil

from baton.models.checkpoint import Checkpoint
from tests.support.meta import write_hollow_safetensors
from tests.support.servers import BAGEL

CONFIG = {
    "llm_config": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "max_window_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
    "vit_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16},
    "max_latent_size": 32,
    "vit_max_num_patch_per_side": 70,
}
WIDTH, VIT = 3584, 1152


def biased(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def transformer():
    shapes = {
        "language_model.lm_head.weight": (152064, WIDTH),
        "language_model.model.embed_tokens.weight": (152064, WIDTH),
    }
    for expert in ("", "_moe_gen"):
        shapes[f"language_model.model.norm{expert}.weight"] = (WIDTH,)
        for layer in (f"language_model.model.layers.{index}" for index in range(28)):
            for part, rows in {"q": WIDTH, "k": 512, "v": 512}.items():
                shapes |= biased(f"{layer}.self_attn.{part}_proj{expert}", rows, WIDTH)
            unbiased = {
                f"self_attn.o_proj{expert}": (WIDTH, WIDTH),
                f"mlp{expert}.down_proj": (WIDTH, 18944),
                **{f"mlp{expert}.{part}_proj": (18944, WIDTH) for part in ("gate", "up")},
                **{f"self_attn.{part}_norm{expert}": (128,) for part in "qk"},
                **{f"{part}_layernorm{expert}": (WIDTH,) for part in ("input", "post_attention")},
            }
            shapes |= {f"{layer}.{name}.weight": shape for name, shape in unbiased.items()}
    shapes |= (
        biased("vae2llm", WIDTH, 64) | biased("llm2vae", 64, WIDTH) | {"latent_pos_embed.pos_embed": (4096, WIDTH)}
    )
    return shapes | biased("time_embedder.mlp.0", WIDTH, 256) | biased("time_embedder.mlp.2", WIDTH, WIDTH)


def vit():
    shapes = biased("embeddings.patch_embedding", VIT, 588) | biased("post_layernorm", VIT)
    shapes["embeddings.position_embedding.weight"] = (4900, VIT)
    for layer in (f"encoder.layers.{index}" for index in range(26)):
        shapes |= biased(f"{layer}.layer_norm1", VIT) | biased(f"{layer}.layer_norm2", VIT)
        shapes |= biased(f"{layer}.mlp.fc1", 4304, VIT) | biased(f"{layer}.mlp.fc2", VIT, 4304)
        for part in ("q", "k", "v", "out"):
            shapes |= biased(f"{layer}.self_attn.{part}_proj", VIT, VIT)
    shapes = {f"vit_model.vision_model.{name}": shape for name, shape in shapes.items()}
    shapes |= biased("connector.fc1", WIDTH, VIT) | biased("connector.fc2", WIDTH, WIDTH)
    return shapes | {"vit_pos_embed.pos_embed": (4900, WIDTH)}


def vae_block(name, before, after):
    shapes = biased(f"{name}.norm1", before) | biased(f"{name}.conv1", after, before, 3, 3)
    shapes |= biased(f"{name}.norm2", after) | biased(f"{name}.conv2", after, after, 3, 3)
    return shapes | (biased(f"{name}.nin_shortcut", after, before, 1, 1) if before != after else {})


def vae_half(half, way, levels, blocks, channels_in, channels_out):
    widths = (128, 256, 512, 512)
    width = widths[levels[0]]
    shapes = biased(f"{half}.conv_in", width, channels_in, 3, 3) | biased(f"{half}.mid.attn_1.norm", 512)
    shapes |= vae_block(f"{half}.mid.block_1", 512, 512) | vae_block(f"{half}.mid.block_2", 512, 512)
    for part in ("q", "k", "v", "proj_out"):
        shapes |= biased(f"{half}.mid.attn_1.{part}", 512, 512, 1, 1)
    for level in levels:
        for block in range(blocks):
            shapes |= vae_block(f"{half}.{way}.{level}.block.{block}", width, width := widths[level])
        if level != levels[-1]:
            shapes |= biased(f"{half}.{way}.{level}.{way}sample.conv", width, width, 3, 3)
    return shapes | biased(f"{half}.norm_out", width) | biased(f"{half}.conv_out", channels_out, width, 3, 3)


FILES = {
    "ema.safetensors": transformer() | vit(),
    "ae.safetensors": vae_half("encoder", "down", (0, 1, 2, 3), 2, 3, 32)
    | vae_half("decoder", "up", (3, 2, 1, 0), 3, 16, 3),
}


def write(folder):
    config = Checkpoint(BAGEL).config
    config |= {key: config[key] | value if isinstance(value, dict) else value for key, value in CONFIG.items()}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BAGEL / name, folder)
    for name, shapes in FILES.items():
        write_hollow_safetensors(folder / name, shapes)
