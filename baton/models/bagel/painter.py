"""BAGEL's diffusion stage: Euler steps along the guided velocity, then the VAE's decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.models.bagel import flow
from baton.models.bagel.denoiser import Branch, Denoiser, rope_turn
from baton.models.bagel.latents import VAE_SCALE, VAE_SHIFT, LatentEmbedder, from_patches
from baton.models.bagel.names import MODEL
from baton.models.bagel.segments import Segments
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import Sizes
from baton.models.checkpoint import Checkpoint
from baton.models.painter import Canvas, Context, Painter
from baton.models.size import Size
from baton.models.vae import build_decoder, flux_slots
from baton.models.weights import Slot, WeightTable

AR_ONLY = r"vit_model\.|vit_pos_embed\.|connector\.|encoder\.|language_model\.(lm_head|model\.norm)\."


@dataclass(eq=False)
class BagelCanvas(Canvas):
    settings: Settings
    distinct: list[Branch]  # the main context's first
    roles: list[int]  # for each of the request's contexts, its index in `distinct`
    times: list[float]
    guided: list[bool]
    embedded_times: Tensor  # [steps, width]
    latent: Tensor  # [rows, columns, values], float32
    velocity: Tensor  # of the last step
    steps: int
    step: int = 0

    @property
    def branches(self) -> int:
        return len(self.distinct) if self.guided[self.step] else 1

    @property
    def tokens(self) -> int:
        return self.branches * (self.latent.shape[0] * self.latent.shape[1] + 2)

    def advance(self, velocities: Sequence[Tensor]) -> None:
        guided = self.guided[self.step]
        velocity = flow.guide(self.settings, *(velocities[role] for role in self.roles)) if guided else velocities[0]
        self.velocity = velocity.view_as(self.latent)
        self.latent = self.latent - (self.times[self.step] - self.times[self.step + 1]) * self.velocity
        self.step += 1

    def forecast(self) -> Tensor:
        return self.latent - self.times[self.step] * self.velocity


class BagelPainter(Painter[BagelCanvas]):
    def __init__(self, sizes: Sizes, marker_ids: tuple[int, int]) -> None:
        super().__init__()
        self.sizes, self.marker_ids = sizes, marker_ids
        transformer, latent = sizes.transformer, sizes.latent
        self.row_shape = (transformer.layers, transformer.kv_heads, 2 * transformer.head_size)
        self.embedder = LatentEmbedder(latent, transformer.width)
        self.denoiser = Denoiser(transformer, latent.values)
        self.decoder = build_decoder(latent.channels, latent.vae_widths, latent.vae_blocks)

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> "BagelPainter":
        return cls(Sizes.read(checkpoint.config, checkpoint.shapes), Segments(checkpoint).markers)

    def weight_table(self) -> WeightTable:
        table_shape = (self.sizes.transformer.vocabulary, self.sizes.transformer.width)
        markers = Slot(table_shape, lambda table: self.denoiser.markers.copy_(table[list(self.marker_ids)]))
        slots = self.embedder.slots() | self.denoiser.slots() | flux_slots(self.decoder)
        return WeightTable(slots | {f"{MODEL}.embed_tokens.weight": markers}, foreign=AR_ONLY)

    def start(self, settings: Settings, contexts: Sequence[Context], size: Size, seed: int) -> BagelCanvas:
        like, latent = self.denoiser.markers, self.sizes.latent
        distinct = {id(context): context for context in contexts}
        rows, columns = size.height // latent.stride, size.width // latent.stride
        noise = flow.noise(rows * columns, latent.values, seed).view(rows, columns, -1).to(like.device)
        times = flow.schedule(settings)
        return BagelCanvas(
            settings,
            distinct=[
                Branch(one.runs, rope_turn(one.rope, self.sizes.transformer).to(like)) for one in distinct.values()
            ],
            roles=[list(distinct).index(id(context)) for context in contexts],
            times=times.tolist(),
            guided=flow.guided_steps(times, settings),
            embedded_times=self.embedder.embed_times(times[:-1].to(like.device)),
            latent=noise,
            velocity=torch.zeros_like(noise),
            steps=settings.points - 1,
        )

    def step(self, canvases: Sequence[BagelCanvas]) -> None:
        embedded, branches = [], []
        for canvas in canvases:
            embedded += [self.embedder(canvas.latent, canvas.embedded_times[canvas.step])] * canvas.branches
            branches += canvas.distinct[: canvas.branches]
        velocities = iter(self.denoiser(embedded, branches))
        for canvas in canvases:
            canvas.advance([next(velocities) for _ in range(canvas.branches)])

    def decode(self, latent: Tensor) -> Tensor:
        planes = from_patches(latent, self.sizes.latent.patch) / VAE_SCALE + VAE_SHIFT
        image = self.decoder(planes[None].to(self.denoiser.markers.dtype))[0].float()
        return ((0.5 * image + 0.5).clamp(0, 1) * 255).floor().permute(1, 2, 0)
