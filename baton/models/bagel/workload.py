"""BAGEL at its published sizes with random weights, for `baton bench`."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from baton.models.bagel.fields import DrawFields
from baton.models.bagel.painter import BagelCanvas, BagelPainter
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import LatentSizes, Sizes, TransformerSizes, VitSizes, flux_vae
from baton.models.checkpoint import Checkpoint
from baton.models.nn.network import fill_at_random, tune
from baton.models.painter import Context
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


def denoising_step(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], None], float]:
    """Returns a function that takes one guided step of text to image, and the step's FLOPs."""
    painter = _painter(FEW_LAYERS, device, dtype)
    canvas = _start(painter, side=512, steps=50)
    return lambda: painter.step([canvas]), _flops(painter, canvas, is_guided=True)


def _image(side: int, steps: int, device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Returns a function that draws and decodes a whole square image, and the FLOPs of its steps."""
    painter = _painter(PUBLISHED.transformer.layers, device, dtype)

    def draw() -> torch.Tensor:
        canvas = _start(painter, side, steps)
        while canvas.step < canvas.steps:
            painter.step([canvas])
        return painter.decode(canvas.latent)

    canvas = _start(painter, side, steps)
    return draw, sum(_flops(painter, canvas, is_guided) for is_guided in canvas.guided)


small_image = partial(_image, 512, 20)
large_image = partial(_image, 1024, 50)


def widen(folder: Path) -> None:
    """Gives a miniature's transformer the published width. The ViT and the VAE stay as small as they are."""
    config = Checkpoint(folder).config
    sizes = PUBLISHED.transformer
    config["llm_config"] |= {
        "num_hidden_layers": FEW_LAYERS,
        "max_window_layers": FEW_LAYERS,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
    }
    (folder / "config.json").write_text(json.dumps(config))


def unbatch(painter: BagelPainter) -> None:
    """Makes the painter run one guidance branch at a time, as a baseline."""
    together = painter.denoiser.forward
    painter.denoiser.forward = lambda canvases, branches: [  # type: ignore[method-assign]
        together([canvas], [branch])[0] for canvas, branch in zip(canvases, branches, strict=True)
    ]


def _painter(layers: int, device: torch.device, dtype: torch.dtype) -> BagelPainter:
    with torch.device("meta"):
        sizes = replace(PUBLISHED, transformer=replace(PUBLISHED.transformer, layers=layers))
        painter = BagelPainter(sizes, marker_ids=(0, 1))
    fill_at_random(painter.allocate(device, dtype))
    tune(painter, compiles=device.type == "cuda")
    return painter


def _start(painter: BagelPainter, side: int, steps: int) -> BagelCanvas:
    """A canvas for text to image, against a random prompt."""
    layers, *row = painter.row_shape
    kv = painter.denoiser.markers.new_empty(layers, PROMPT_TOKENS, *row).normal_()
    prompt = Context((kv,), PROMPT_TOKENS)
    settings = Settings.of(DrawFields(num_inference_steps=steps))
    return painter.start(settings, [prompt, Context((), 0), prompt], Size(side, side), seed=0)


def _flops(painter: BagelPainter, canvas: BagelCanvas, is_guided: bool) -> float:
    """The useful FLOPs of one step: only the latent tokens' projections, MLPs and attention count."""
    sizes = painter.sizes.transformer
    tokens = canvas.latent[..., 0].numel()
    branches = 2 if is_guided else 1
    weights = sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
    products = branches * 2 * weights
    attention = 4 * sizes.width * (branches * tokens + PROMPT_TOKENS)
    return sizes.layers * tokens * (products + attention)
