"""A step of the DiT at the published width, with few layers and random weights, for `baton bench`."""

from collections.abc import Callable
from dataclasses import replace

import torch

from baton.models.mammoth.dit import Dit
from baton.models.mammoth.sizes import DitSizes

PUBLISHED = DitSizes(
    16, 2, 2520, 10240, heads=21, kv_heads=7, eps=1e-5, rope_axes=(40, 40, 40), channels=16, patch=2, time_scale=1000
)
CONTEXT_WIDTH, CONTEXT_ROWS = 3584, (160, 70)  # a prompt with the Q-Former's rows, and the default negative prompt
SIDE = 32  # patches, for 512 pixels


def denoising_step(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """A guided step. Only the blocks' projections, MLPs and attention count as useful, the noise refiner's once."""
    sizes = replace(PUBLISHED, layers=2, refiner_layers=1)
    with torch.device(device):
        dit = Dit(sizes, CONTEXT_WIDTH).to(dtype)
        branches = [dit.refine(torch.randn(rows, CONTEXT_WIDTH, dtype=dtype), SIDE, SIDE) for rows in CONTEXT_ROWS]
        latent, times = torch.randn(SIDE**2, sizes.channels * sizes.patch**2), dit.embed_times(torch.tensor([0.5]))

    weights = sizes.width * (2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width)
    lengths = [SIDE**2] * sizes.refiner_layers + [SIDE**2 + rows for rows in CONTEXT_ROWS] * sizes.layers
    return lambda: dit([latent], times, [branches]), sum(2 * weights * n + 4 * sizes.width * n * n for n in lengths)
