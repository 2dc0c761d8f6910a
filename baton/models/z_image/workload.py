"""Z-Image-Turbo with few layers and random weights, for `baton bench`."""

from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant{{ '\n' }}"
# The sizes of the text encoder and of the denoiser, and the VAE's widths.
PUBLISHED = (
    {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    {"dim": 3840, "n_heads": 30, "n_kv_heads": 30, "axes_dims": [32, 48, 48]},
    (128, 256, 512, 512),
)
MINIATURE = (
    {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [8, 12, 12]},
    (32, 32, 32, 32),
)
ENCODER_LAYERS, DENOISER_LAYERS, REFINER_LAYERS = 3, 2, 1  # of 36, 30 and 2


def write_checkpoint(folder: Path, is_wide: bool) -> None:
    """Its tokenizer has a token for each byte, so a prompt is about four times as long as with the real one."""
    encoder, denoiser, widths = PUBLISHED if is_wide else MINIATURE
    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    layers = {"n_layers": DENOISER_LAYERS, "n_refiner_layers": REFINER_LAYERS}
    pipeline = diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.AutoencoderKL(block_out_channels=widths, layers_per_block=2, latent_channels=16, **levels, **plain),
        transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=320, num_hidden_layers=ENCODER_LAYERS, **encoder)),
        tokenizer,
        diffusers.ZImageTransformer2DModel(cap_feat_dim=encoder["hidden_size"], **layers, **denoiser),
    )
    for network in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        network.type(torch.bfloat16)
    pipeline.save_pretrained(folder)
