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
CONTEXT_WIDTH, CONTEXT_ROWS = 3584, (160, 70)  # a prompt with the Q-Former's rows, and the default negative prompt
STEPS = 50


def _step(sizes: DitSizes, side: int, device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """A guided one. Only the blocks' projections, MLPs and attention count as useful, the noise refiner's once."""
    with torch.device(device):
        dit = Dit(sizes, CONTEXT_WIDTH).to(dtype)
        fill_at_random(dit)
        tune(dit, compiles=device.type == "cuda")
        contexts = [torch.randn(rows, CONTEXT_WIDTH, dtype=dtype) for rows in CONTEXT_ROWS]
        latent, time = torch.randn(side**2, sizes.channels * sizes.patch**2), torch.full((1,), 0.5)
    branches, times = [dit.refine(context, side, side) for context in contexts], dit.embed_times(time)
    weights = sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
    lengths = [side**2] * sizes.refiner_layers + [side**2 + rows for rows in CONTEXT_ROWS] * sizes.layers
    return lambda: dit([latent], times, [branches]), sum(2 * weights * n + 4 * sizes.width * n * n for n in lengths)


denoising_step = partial(_step, replace(PUBLISHED, layers=2, refiner_layers=1), 32)


def large_image(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    step, flops = _step(PUBLISHED, 64, device, dtype)
    with torch.device(device):
        vae, latent = VaeDecoder(VAE).to(dtype), torch.randn(VAE.channels, 128, 128)

    def draw() -> torch.Tensor:
        for _ in range(STEPS):
            step()
        return vae(latent)

    return draw, STEPS * flops
