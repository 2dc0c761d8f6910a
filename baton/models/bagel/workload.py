"""BAGEL at its published sizes with random weights, for `baton bench`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from baton.models.bagel.family import Bagel
from baton.models.bagel.fields import DrawFields
from baton.models.bagel.painter import BagelCanvas, BagelPainter
from baton.models.bagel.segments import VAE
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import LatentSizes, Sizes, TransformerSizes, VitSizes, flux_vae
from baton.models.checkpoint import INDEX, Checkpoint
from baton.models.nn.network import fill_at_random, tune
from baton.models.nn.vae import VaeEncoder
from baton.models.painter import Context
from baton.models.prompt import Prompt
from baton.models.size import Size

PUBLISHED = Sizes(
    TransformerSizes(
        28, 3584, 18944, heads=28, kv_heads=4, vocabulary=152064, positions=32768, rope_theta=1e6, eps=1e-6
    ),
    VitSizes(26, 1152, 4304, heads=16, patch=14, side=70),
    LatentSizes(flux_vae(16, (128, 256, 512, 512), blocks=2), patch=2, side=64),
)
FEW_LAYERS = 2
PROMPT_TOKENS = 32


def denoising_step(
    device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> tuple[Callable[[], None], float]:
    """Returns a function that takes one guided step of text to image, and the step's FLOPs."""
    painter = _painter(FEW_LAYERS, device, dtype, quantization)
    canvas = _start(painter, side=512, steps=50)
    return lambda: painter.step([canvas]), _flops(painter, canvas, [PROMPT_TOKENS, 0])


def editing_step(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], None], float]:
    """The same for an edit at the native size, whose three contexts are: all, the picture, and the instruction."""
    painter, side = _painter(FEW_LAYERS, device, dtype), PUBLISHED.latent.longest
    picture = PUBLISHED.latent.side**2 + PUBLISHED.vit.side**2 + 4
    whole = _random_rows(painter, picture + PROMPT_TOKENS)
    runs = whole, whole[:, :picture], _random_rows(painter, PROMPT_TOKENS)
    settings = Settings.of(DrawFields.parse({}, has_images=True))
    canvas = painter.start(settings, [Context((run,), PROMPT_TOKENS) for run in runs], Size(side, side), seed=0)
    return lambda: painter.step([canvas]), _flops(painter, canvas, [run.shape[1] for run in runs])


def _image(side: int, steps: int, device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Returns a function that draws and decodes a whole square image, and the FLOPs of its steps."""
    painter = _painter(PUBLISHED.transformer.layers, device, dtype)

    def draw() -> torch.Tensor:
        canvas = _start(painter, side, steps)
        while canvas.step < canvas.steps:
            painter.step([canvas])
        return painter.decode(canvas.latent)

    canvas = _start(painter, side, steps)
    return draw, sum(
        _flops(painter, canvas, [PROMPT_TOKENS, 0] if guided else [PROMPT_TOKENS]) for guided in canvas.guided
    )


small_image = partial(_image, 512, 20)
large_image = partial(_image, 1024, 50)


def widen(folder: Path) -> None:
    """Gives a miniature the published widths and sizes of pictures, with few layers in the transformer and the ViT."""
    checkpoint = Checkpoint(folder)
    config, sizes, vit, latent = checkpoint.config, PUBLISHED.transformer, PUBLISHED.vit, PUBLISHED.latent
    config["llm_config"] |= {
        "num_hidden_layers": FEW_LAYERS,
        "max_window_layers": FEW_LAYERS,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
    }
    config["vit_config"] |= {
        "num_hidden_layers": FEW_LAYERS + 1,  # the last is dropped
        "hidden_size": vit.width,
        "intermediate_size": vit.mlp_width,
        "num_attention_heads": vit.heads,
    }
    (folder / "config.json").write_text(json.dumps(config | {"vit_max_num_patch_per_side": vit.side}))
    # The other sizes are read from the lengths of these tensors.
    lengths = {"latent_pos_embed.pos_embed": latent.side**2, f"decoder.up.0.block.{latent.vae.blocks}.conv2.weight": 1}
    lengths |= {f"decoder.up.{level}.block.0.conv2.weight": width for level, width in enumerate(latent.vae.widths)}
    for file in (*checkpoint.weight_files, folder / INDEX):
        file.unlink(missing_ok=True)
    save_file({name: torch.zeros(length) for name, length in lengths.items()}, folder / "model.safetensors")


def prefill_flops(family: Bagel, prompt: Prompt) -> float:
    """The useful FLOPs of exporting a prompt. Of the last layer, only the keys and values count."""
    sizes, vit, flops = family.sizes.transformer, family.sizes.vit, 0.0
    visible = np.arange(1, len(prompt) + 1)  # how many keys each token sees
    for item in prompt.items:
        visible[item.offset : item.offset + item.length] = item.offset + item.length
        if item.kind == VAE:
            with torch.device("meta"), FlopCounterMode(display=False) as counter:
                VaeEncoder(family.sizes.latent.vae)(torch.empty(3, *item.data.shape[:2]))
            flops += counter.get_total_flops()
        else:
            layer = 2 * vit.width * (4 * vit.width + 2 * vit.mlp_width) + 4 * vit.width * item.length
            flops += item.length * (vit.layers * layer + 2 * sizes.width * (vit.width + sizes.width))
    layer = len(prompt) * 2 * _layer_weights(sizes) + 4 * sizes.width * int(visible.sum())
    return flops + (sizes.layers - 1) * layer + len(prompt) * 4 * sizes.width * sizes.kv_heads * sizes.head_size


def unbatch(painter: BagelPainter) -> None:
    """Makes the painter run one guidance branch at a time, as a baseline."""
    together = painter.denoiser.forward
    painter.denoiser.forward = lambda canvases, branches: [  # type: ignore[method-assign]
        together([canvas], [branch])[0] for canvas, branch in zip(canvases, branches, strict=True)
    ]


def _painter(layers: int, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> BagelPainter:
    with torch.device("meta"):
        sizes = replace(PUBLISHED, transformer=replace(PUBLISHED.transformer, layers=layers))
        painter = BagelPainter(sizes, marker_ids=(0, 1))
    fill_at_random(painter.allocate(device, dtype, quantization))
    tune(painter, compiles=device.type == "cuda")
    return painter


def _start(painter: BagelPainter, side: int, steps: int) -> BagelCanvas:
    """A canvas for text to image, against a random prompt."""
    prompt = Context((_random_rows(painter, PROMPT_TOKENS),), PROMPT_TOKENS)
    settings = Settings.of(DrawFields(num_inference_steps=steps))
    return painter.start(settings, [prompt, Context((), 0), prompt], Size(side, side), seed=0)


def _random_rows(painter: BagelPainter, tokens: int) -> torch.Tensor:
    layers, *row = painter.row_shape
    return painter.denoiser.markers.new_empty(layers, tokens, *row).normal_()


def _flops(painter: BagelPainter, canvas: BagelCanvas, contexts: Sequence[int]) -> float:
    """The useful FLOPs of one step against contexts of these lengths: only those of the latent tokens count."""
    sizes, tokens = painter.sizes.transformer, canvas.latent[..., 0].numel()
    branches = (2 * _layer_weights(sizes) + 4 * sizes.width * (tokens + context) for context in contexts)
    return sizes.layers * tokens * sum(branches)


def _layer_weights(sizes: TransformerSizes) -> int:
    return sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
