"""A denoising step at the published width, with few layers and random weights, for `baton bench`."""

from collections.abc import Callable
from dataclasses import replace

import torch

from baton.models.bagel.fields import DrawFields
from baton.models.bagel.painter import BagelPainter
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import LatentSizes, Sizes, TransformerSizes, VitSizes, flux_vae
from baton.models.painter import Context
from baton.models.size import Size

PUBLISHED = Sizes(
    TransformerSizes(
        28, 3584, 18944, heads=28, kv_heads=4, vocabulary=152064, positions=32768, rope_theta=1e6, eps=1e-6
    ),
    VitSizes(26, 1152, 4304, heads=16, patch=14, side=70),
    LatentSizes(flux_vae(16, (128, 256, 512, 512), blocks=2), patch=2, side=64),
)
LAYERS, SIZE, PROMPT_TOKENS = 2, Size(512, 512), 32


def denoising_step(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], None], float]:
    """A guided step of text to image. Only the latent tokens' projections, MLPs and attention count as useful."""
    sizes = replace(PUBLISHED.transformer, layers=LAYERS)
    with torch.device("meta"):
        painter = BagelPainter(replace(PUBLISHED, transformer=sizes), marker_ids=(0, 1))
    for parameter in painter.allocate(device, dtype).parameters():
        parameter.uniform_(-0.03, 0.03)
    rows = torch.randn(LAYERS, PROMPT_TOKENS, *painter.row_shape[1:], device=device, dtype=dtype)
    prompt = Context((rows,), PROMPT_TOKENS)
    canvas = painter.start(Settings.of(DrawFields()), [prompt, Context((), 0), prompt], SIZE, seed=0)

    tokens = canvas.latent[..., 0].numel()
    weights = sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
    keys = 2 * tokens + PROMPT_TOKENS
    return lambda: painter.step([canvas]), LAYERS * tokens * (2 * 2 * weights + 4 * sizes.width * keys)
