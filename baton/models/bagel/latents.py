"""Conversions between pixels, latents and tokens, which both stages use."""

import torch
from torch import Tensor, nn

from baton.models.bagel.sizes import LatentSizes
from baton.models.nn.layers import sinusoids
from baton.models.weights import Slot, module_slots

TIME_FREQUENCIES = 128


def normalise(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts 8-bit [height, width, 3] to [3, height, width] between -1 and 1."""
    return ((pixels.permute(2, 0, 1).float() / 255 - 0.5) / 0.5).to(dtype)


class PositionTable(nn.Module):
    """A vector for each cell of a square grid. A smaller image takes the top left corner, never an interpolation."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.weight = nn.Parameter(torch.empty(side * side, width))

    def forward(self, rows: int, columns: int) -> Tensor:
        return self.weight.unflatten(0, (self.side, self.side))[:rows, :columns]


class LatentEmbedder(nn.Module):
    """Turns patches of a latent into the transformer's tokens, adding their time and their place in the image."""

    def __init__(self, sizes: LatentSizes, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(sizes.values, width)
        self.time_mlp = nn.Sequential(nn.Linear(2 * TIME_FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))
        self.positions = PositionTable(sizes.side, width)

    def embed_times(self, times: Tensor) -> Tensor:
        """Embeds [times], each between 0 and 1, as [times, width]."""
        return self.time_mlp(sinusoids(times, TIME_FREQUENCIES).to(self.project.weight.dtype))

    def forward(self, patches: Tensor, time: Tensor) -> Tensor:
        """Embeds [rows, columns, values] as [tokens, width]. `time` is a row from `embed_times`."""
        projected = self.project(patches.to(time.dtype))
        return (projected + time + self.positions(*patches.shape[:2])).flatten(0, 1)

    def slots(self) -> dict[str, Slot]:
        return {
            **module_slots("vae2llm.", self.project),
            **module_slots("time_embedder.mlp.", self.time_mlp),
            "latent_pos_embed.pos_embed": Slot.of(self.positions.weight),
        }
