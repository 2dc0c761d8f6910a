"""MammothModa2's DiT at its published sizes with random weights, for `baton bench`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from baton.models.mammoth.dit import Dit
from baton.models.mammoth.sizes import DitSizes
from baton.models.nn.network import fill_at_random, tune
from baton.models.nn.vae import VaeDecoder
from baton.models.size import VaeSizes

PUBLISHED = DitSizes(
    16, 2, 2520, 10240, heads=21, kv_heads=7, eps=1e-5, rope_axes=(40, 40, 40), channels=16, patch=2, time_scale=1000
)
VAE = VaeSizes(16, (128, 256, 512, 512), blocks=2, groups=32, scale=0.3611, shift=0.1159)
CONTEXT_WIDTH = 3584
CONTEXT_ROWS = (160, 70)  # a prompt with the Q-Former's rows, and the default negative prompt
STEPS = 50


def _step(sizes: DitSizes, side: int, device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Returns a function that takes one guided step of a square with `side` patches a side, and its useful FLOPs.

    Only the blocks' projections, MLPs and attention count as useful, and the noise refiner's only once.
    """
    with torch.device(device):
        dit = Dit(sizes, CONTEXT_WIDTH).to(dtype)
        fill_at_random(dit)
        tune(dit, compiles=device.type == "cuda")
        contexts = [torch.randn(rows, CONTEXT_WIDTH, dtype=dtype) for rows in CONTEXT_ROWS]
        latent = torch.randn(side**2, sizes.channels * sizes.patch**2)
        time = torch.full((1,), 0.5)
    branches = [dit.refine(context, side, side) for context in contexts]
    times = dit.embed_times(time)
    weights = sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
    lengths = [side**2] * sizes.refiner_layers + [side**2 + rows for rows in CONTEXT_ROWS] * sizes.layers
    flops = sum(2 * weights * length + 4 * sizes.width * length**2 for length in lengths)
    return lambda: dit([latent], times, [branches]), flops


denoising_step = partial(_step, replace(PUBLISHED, layers=2, refiner_layers=1), 32)


def large_image(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Returns a function that does the work of a whole 1024x1024 image, and the useful FLOPs of its steps."""
    step, flops = _step(PUBLISHED, 64, device, dtype)
    with torch.device(device):
        vae = VaeDecoder(VAE).to(dtype)
        latent = torch.randn(VAE.channels, 128, 128)

    def draw() -> torch.Tensor:
        for _ in range(STEPS):
            step()
        return vae(latent)

    return draw, STEPS * flops
