"""MammothModa2's diffusion stage. Time runs from 0 (noise) to 1 (image)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.models.checkpoint import Checkpoint
from baton.models.mammoth.dit import Branch, Dit
from baton.models.mammoth.family import NOT_DRAWING
from baton.models.mammoth.fields import Settings
from baton.models.mammoth.qformer import QFormer
from baton.models.mammoth.sizes import Sizes
from baton.models.nn.layers import from_patches, seeded_noise, to_patches
from baton.models.nn.vae import VaeDecoder
from baton.models.painter import Canvas, Context, Painter
from baton.models.size import Size
from baton.models.weights import WeightTable, module_slots


def schedule(steps: int, latent_pixels: int) -> Tensor:
    """The times from 0 to 1, [steps + 1]. Larger images spend longer near the noise."""
    shift = math.sqrt(latent_pixels) / 40
    uniform = torch.linspace(0, 1, steps + 1, dtype=torch.float32, device="cpu")
    return uniform / (shift - shift * uniform + uniform)


@dataclass(eq=False, kw_only=True)
class MammothCanvas(Canvas):
    scale: float
    refined: list[Branch]  # the prompt's, then the negative prompt's

    @property
    def branches(self) -> int:
        return 2 if self.guided[self.step] else 1

    @property
    def tokens(self) -> int:
        return sum(len(branch.cos_sin) for branch in self.refined[: self.branches])

    def combine(self, velocities: Sequence[Tensor]) -> Tensor:
        if len(velocities) == 1:
            return velocities[0]
        main, negative = velocities
        return negative + self.scale * (main - negative)


class MammothPainter(Painter[MammothCanvas]):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.row_shape = sizes.language.row_shape
        self.qformer = QFormer(sizes.qformer)
        self.dit = Dit(sizes.dit, sizes.language.width)
        self.vae = VaeDecoder(sizes.vae)

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> "MammothPainter":
        return cls(Sizes.read(checkpoint.config))

    def weight_table(self) -> WeightTable:
        slots = self.qformer.slots() | self.dit.slots() | module_slots("gen_vae.decoder.", self.vae.decoder)
        return WeightTable(slots, foreign=NOT_DRAWING)

    def start(self, settings: Settings, contexts: Sequence[Context], size: Size, seed: int) -> MammothCanvas:
        main, *negative = (context.hidden_states(self.sizes.language.width) for context in contexts)
        parts = []
        if "text" in self.sizes.conditions:
            parts.append(main[list(settings.text_rows)])
        if "image" in self.sizes.conditions:
            parts.append(self.qformer(main[list(settings.image_rows)]))
        latent_shape = (self.sizes.dit.channels, *(side // self.sizes.vae.downsampling for side in size))
        noise = to_patches(seeded_noise(latent_shape, seed), self.sizes.dit.patch).to(main.device)
        times = schedule(len(settings.guided), math.prod(latent_shape[1:]))
        return MammothCanvas(
            latent=noise,
            times=times.tolist(),
            embedded_times=self.dit.embed_times(times[:-1].to(main.device)),
            guided=settings.guided,
            scale=settings.scale,
            refined=[self.dit.refine(context, *noise.shape[:2]) for context in (torch.cat(parts), *negative)],
        )

    def step(self, canvases: Sequence[MammothCanvas]) -> None:
        velocities = self.dit(
            [canvas.latent.flatten(0, 1) for canvas in canvases],
            torch.stack([canvas.embedded_times[canvas.step] for canvas in canvases]),
            [canvas.refined[: canvas.branches] for canvas in canvases],
        )
        for canvas, branch_velocities in zip(canvases, velocities, strict=True):
            canvas.advance(branch_velocities)

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae(from_patches(latent, self.sizes.dit.patch)).round()
