"""Miniatures of diffusers' pipelines, with seeded random weights, and the pictures that diffusers draws with them."""

import base64
import copy
import json
from functools import cache

import diffusers
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from baton.models.qwen_image.family import DRAWING_TASK, EDITING_TASK
from tests.support.cases import png

CONTROLS = [f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
LANGUAGE = {
    "vocab_size": 400,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN_SCHEDULE = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}


def qwen_tokenizer():
    """Its few merges leave each system prompt longer than the rows that Qwen-Image skips."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator([DRAWING_TASK, EDITING_TASK, *["\n\n"] * 9], trainer)
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(learnt["vocab"], [*map(tuple, learnt["merges"])], chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": CONTROLS})
    return tokenizer


def small_vae(channels, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8, 16, 16), latent_channels=channels, norm_num_groups=4, **blocks, **options
    )


def flux_vae(channels):
    return small_vae(channels, scaling_factor=0.36, shift_factor=0.12, use_quant_conv=False, use_post_quant_conv=False)


def z_image():
    sizes = {"dim": 48, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [4, 6, 6]}
    return diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        flux_vae(4),
        transformers.Qwen3Model(transformers.Qwen3Config(**LANGUAGE, head_dim=16)),
        qwen_tokenizer(),
        diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=48, **sizes),
    )


def qwen_parts(**denoiser):
    tokenizer = qwen_tokenizer()
    start, end, image, video = tokenizer.convert_tokens_to_ids(CONTROLS[2:])
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 48},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    statistics = {"latents_mean": [-0.7, 0.1, 0.9, 0.4], "latents_std": [2.8, 1.4, 2.3, 1.2]}
    parts = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**QWEN_SCHEDULE),
        "vae": diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=4, num_res_blocks=1, **statistics),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "tokenizer": tokenizer,
        "transformer": diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, joint_attention_dim=48, **sizes, **denoiser
        ),
    }
    for name, weight in parts["transformer"].named_parameters():  # or the prompt would hardly show
        weight.data *= 3 if any(part in name for part in ("attn", "_mod", "proj_out")) and "norm" not in name else 1
    parts["vae"].decoder.conv_out.weight.data *= 3
    return parts


def qwen_image():
    return diffusers.QwenImagePipeline(**qwen_parts())


def qwen_edit():
    parts = qwen_parts(zero_cond_t=True)
    media = transformers.Qwen2VLImageProcessor(), parts["tokenizer"], transformers.Qwen2VLVideoProcessor()
    return diffusers.QwenImageEditPlusPipeline(**parts, processor=transformers.Qwen2VLProcessor(*media))


def clip_parts():
    letters = [*pre_tokenizers.ByteLevel.alphabet()]
    words = ["<|startoftext|>", "<|endoftext|>", *sorted(letters), *sorted(f"{letter}</w>" for letter in letters)]
    tokenizer = transformers.CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=77)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return tokenizer, transformers.CLIPTextConfig(vocab_size=len(words), projection_dim=16, **sizes, **ids)


def sdxl():
    tokenizer, clip = clip_parts()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        cross_attention_dim=32,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    encoders = transformers.CLIPTextModel(clip), transformers.CLIPTextModelWithProjection(clip)
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading")
    return diffusers.StableDiffusionXLPipeline(small_vae(4), *encoders, tokenizer, tokenizer, unet, scheduler)


def small_t5(width):
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=600, **sizes))


def flux():
    tokenizer, clip = clip_parts()
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    denoiser = diffusers.FluxTransformer2DModel(
        in_channels=16, joint_attention_dim=24, pooled_projection_dim=16, axes_dims_rope=(4, 6, 6), **sizes
    )
    scheduler, encoder = diffusers.FlowMatchEulerDiscreteScheduler(), transformers.CLIPTextModel(clip)
    return diffusers.FluxPipeline(scheduler, flux_vae(4), encoder, tokenizer, small_t5(24), tokenizer, denoiser)


def sd3():
    tokenizer, clip = clip_parts()
    sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    denoiser = diffusers.SD3Transformer2DModel(
        8, in_channels=16, out_channels=16, joint_attention_dim=32, pooled_projection_dim=32, **sizes
    )
    clips = [part for _ in range(2) for part in (transformers.CLIPTextModelWithProjection(clip), tokenizer)]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(denoiser, scheduler, flux_vae(16), *clips, small_t5(32), tokenizer)


def sana():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "caption_channels": 48}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    coder = {"block_types": "ResBlock", "block_out_channels": (8,) * 6, "layers_per_block": (1,) * 6}
    coder["qkv_multiscales"] = ((),) * 6
    halves = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in coder.items()}
    return diffusers.SanaPipeline(
        qwen_tokenizer(),
        transformers.Gemma2Model(transformers.Gemma2Config(**LANGUAGE, head_dim=16)),
        diffusers.AutoencoderDC(latent_channels=4, **halves),
        diffusers.SanaTransformer2DModel(4, 4, sample_size=16, **sizes, **cross),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


@cache
def miniature(build):
    """The pipeline, with no vector left at the zeros or ones that it began with, which would hide a mistake."""
    torch.manual_seed(0)
    pipeline = build()
    for network in pipeline.components.values():
        for name, parameter in network.eval().named_parameters() if isinstance(network, torch.nn.Module) else ():
            if parameter.ndim == 1 or "pad_token" in name or "gamma" in name:
                parameter.data += 0.1 * torch.randn_like(parameter)
    if build is qwen_edit:
        pipeline.text_encoder.register_forward_pre_hook(_with_token_types, with_kwargs=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _with_token_types(encoder, positional, named):
    """diffusers leaves these out, and transformers 5 then gives pictures the positions of text."""
    return positional, named | {"mm_token_type_ids": (named["input_ids"] == encoder.config.image_token_id).int()}


def saved(build, folder):
    miniature(build).save_pretrained(folder)
    return folder


def write_lora(pipeline, file, seed, rename=lambda name: name, alpha=None):
    """Writes a LoRA of rank 2 for the queries and values of a pipeline's denoiser."""
    part, random, tensors = (
        "unet" if hasattr(pipeline, "unet") else "transformer",
        torch.Generator().manual_seed(seed),
        {},
    )
    for name, layer in getattr(pipeline, part).named_modules(prefix=part):
        if name.endswith(("to_q", "to_v")):
            tensors[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=random) / 3
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=random) / 3
            tensors |= {f"{name}.alpha": torch.tensor(alpha)} if alpha else {}
    save_file({rename(name): tensor for name, tensor in tensors.items()}, file)
    return file


def with_loras(build, weights_by_file):
    """A copy of a miniature, with adapters that stay layers of their own."""
    pipeline = copy.deepcopy(miniature(build))
    for file in weights_by_file:
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=file.stem)
    pipeline.set_adapters([file.stem for file in weights_by_file], list(weights_by_file.values()))
    return pipeline


def drawn(pipeline, seed, size=None, **arguments):
    """diffusers' own picture, as base64."""
    if size:
        arguments["width"], arguments["height"] = map(int, size.split("x"))
    [image] = pipeline(generator=torch.Generator().manual_seed(seed), **arguments).images
    return base64.b64encode(png(np.asarray(image))).decode()
