"""The tensors of MammothModa2-Preview, but for its VAE's, restated from its sizes."""

import base64
import json
import shutil

import torch
from diffusers import AutoencoderKL

from baton.models.checkpoint import Checkpoint
from tests.models.bagel.published import biased
from tests.support.meta import write_hollow_safetensors
from tests.support.servers import MAMMOTH

WIDTH, DIT, VISION = 3584, 2520, 1280


def published_config(config):
    language = {"hidden_size": WIDTH, "intermediate_size": 18944, "num_hidden_layers": 28, "moe_type": "ffn-14:28"}
    language |= {"num_attention_heads": 28, "num_key_value_heads": 4, "rope_scaling": {"mrope_section": [16, 24, 24]}}
    language |= {"max_position_embeddings": 128000}
    config["llm_config"]["text_config"] |= language | {"gen_vocab_start_index": 152064, "gen_vocab_size": 32800}
    vision = {"depth": 32, "hidden_size": VISION, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": WIDTH}
    config["llm_config"]["vision_config"] |= vision
    dit = {"hidden_size": DIT, "num_layers": 16, "num_attention_heads": 21, "num_kv_heads": 7, "multiple_of": 256}
    config["gen_dit_config"] |= dit | {"ffn_dim_multiplier": None, "axes_dim_rope": [40, 40, 40]}
    config["gen_vae_config"] |= {
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "norm_num_groups": 32,
    }
    return config | {"gen_image_condition_refiner_config": {"num_layers": 2, "num_queries": 128}}


def weights(prefix, shapes):
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def language_model():
    model = "llm_model.model.language_model"
    shapes = weights("llm_model", {"lm_head": (152064, WIDTH), "gen_head": (32800, WIDTH)})
    shapes |= weights(model, {"embed_tokens": (152064, WIDTH), "gen_embed_tokens": (32800, WIDTH), "norm": (WIDTH,)})
    for index in range(28):
        layer = f"{model}.layers.{index}"
        shapes |= weights(
            layer,
            {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "self_attn.o_proj": (WIDTH, WIDTH)},
        )
        for part, rows in {"q": WIDTH, "k": 512, "v": 512}.items():
            shapes |= biased(f"{layer}.self_attn.{part}_proj", rows, WIDTH)
        for mlp in ["mlp", "gen_mlp"][: 1 + (index >= 14)]:
            shapes |= weights(
                f"{layer}.{mlp}", {"gate_proj": (18944, WIDTH), "up_proj": (18944, WIDTH), "down_proj": (WIDTH, 18944)}
            )
    return shapes


def vision_tower():
    tower = "llm_model.model.visual"
    shapes = weights(tower, {"patch_embed.proj": (VISION, 3, 2, 14, 14), "merger.ln_q": (VISION,)})
    shapes |= biased(f"{tower}.merger.mlp.0", 5120, 5120) | biased(f"{tower}.merger.mlp.2", WIDTH, 5120)
    for block in (f"{tower}.blocks.{index}" for index in range(32)):
        shapes |= weights(block, {"norm1": (VISION,), "norm2": (VISION,)}) | biased(
            f"{block}.mlp.down_proj", VISION, 3420
        )
        for name, rows in {"attn.qkv": 3840, "attn.proj": VISION, "mlp.gate_proj": 3420, "mlp.up_proj": 3420}.items():
            shapes |= biased(f"{block}.{name}", rows, VISION)
    return shapes


def ffn(prefix, width, inner):
    return weights(prefix, {"linear_1": (inner, width), "linear_2": (width, inner), "linear_3": (inner, width)})


def qformer():
    prefix = "gen_image_condition_refiner"
    shapes = {f"{prefix}.query": (1, 128, WIDTH), f"{prefix}.input_proj.0.weight": (WIDTH,)}
    for layer in (f"{prefix}.layers.{index}" for index in range(2)):
        shapes |= weights(layer, dict.fromkeys(["ln_q1", "ln_q2", "ln_ffn"], (WIDTH,))) | ffn(
            f"{layer}.ffn", WIDTH, 14336
        )
        for attention in (f"{layer}.self_attn", f"{layer}.cross_attn"):
            shapes |= {f"{attention}.in_proj_weight": (10752, WIDTH), f"{attention}.in_proj_bias": (10752,)}
            shapes |= biased(f"{attention}.out_proj", WIDTH, WIDTH)
    return shapes | biased(f"{prefix}.input_proj.1", WIDTH, WIDTH)


def blocks(stack, count, is_modulated=True):
    shapes = {}
    for block in (f"gen_transformer.{stack}.{index}" for index in range(count)):
        norms = ["norm1.norm" if is_modulated else "norm1", "norm2", "ffn_norm1", "ffn_norm2"]
        shapes |= weights(block, dict.fromkeys(norms, (DIT,))) | ffn(f"{block}.feed_forward", DIT, 10240)
        shapes |= weights(
            f"{block}.attn", {"to_q": (DIT, DIT), "to_k": (840, DIT), "to_v": (840, DIT), "to_out.0": (DIT, DIT)}
        )
        shapes |= weights(f"{block}.attn", {"norm_q": (120,), "norm_k": (120,)})
        shapes |= biased(f"{block}.norm1.linear", 4 * DIT, 1024) if is_modulated else {}
    return shapes


def dit():
    shapes = {"gen_transformer.time_caption_embed.caption_embedder.0.weight": (WIDTH,)}
    for name, shape in {
        "x_embedder": (DIT, 64),
        "time_caption_embed.timestep_embedder.linear_1": (1024, 256),
        "time_caption_embed.timestep_embedder.linear_2": (1024, 1024),
        "time_caption_embed.caption_embedder.1": (DIT, WIDTH),
        "norm_out.linear_1": (DIT, 1024),
        "norm_out.linear_2": (64, DIT),
    }.items():
        shapes |= biased(f"gen_transformer.{name}", *shape)
    return shapes | blocks("context_refiner", 2, is_modulated=False) | blocks("noise_refiner", 2) | blocks("layers", 16)


AR = language_model() | vision_tower()
DIFFUSION = qformer() | dit()
FOR_EDITING = {
    **blocks("ref_image_refiner", 2),
    **biased("gen_transformer.ref_image_patch_embedder", DIT, 64),
    "gen_transformer.image_index_embedding": (5, DIT),
}


def write(folder):
    shutil.copytree(MAMMOTH, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    config = published_config(Checkpoint(MAMMOTH).config)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "mammothu.tiktoken").open("a") as ranks:
        for rank in range(603, 151643):  # tokens that no text has, to bring the special ones to their published ids
            print(base64.b64encode(b"\xff" + rank.to_bytes(3)).decode(), rank, file=ranks)
    grid = {"eol_token_id": 152064, "visual_token_start_id": 152072, "visual_token_end_id": 168456, "do_sample": True}
    (folder / "t2i_generation_config.json").write_text(json.dumps(grid))
    with torch.device("meta"):
        vae = AutoencoderKL.from_config(config["gen_vae_config"]).state_dict()
    shapes = AR | DIFFUSION | FOR_EDITING | {f"gen_vae.{name}": tuple(tensor.shape) for name, tensor in vae.items()}
    write_hollow_safetensors(folder / "model.safetensors", shapes)
