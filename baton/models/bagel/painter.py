"""BAGEL's diffusion stage: Euler steps along the guided velocity, then the VAE's decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.models.bagel import flow
from baton.models.bagel.denoiser import Branch, Denoiser
from baton.models.bagel.latents import LatentEmbedder
from baton.models.bagel.names import AR_ONLY, MODEL
from baton.models.bagel.segments import Segments
from baton.models.bagel.settings import Settings
from baton.models.bagel.sizes import Sizes
from baton.models.bagel.vae_names import flux_slots
from baton.models.checkpoint import Checkpoint
from baton.models.nn.layers import from_patches, seeded_noise
from baton.models.nn.vae import VaeDecoder
from baton.models.painter import Canvas, Context, Painter
from baton.models.size import Size
from baton.models.weights import Slot, WeightTable


@dataclass(eq=False, kw_only=True)
class BagelCanvas(Canvas):
    settings: Settings
    distinct: list[Branch]  # one for each distinct context, the main context's first
    branch_of_context: list[int]  # for each of the request's contexts, its index in `distinct`

    @property
    def branches(self) -> int:
        return len(self.distinct) if self.guided[self.step] else 1

    @property
    def tokens(self) -> int:
        return self.branches * (self.latent.shape[0] * self.latent.shape[1] + 2)

    def combine(self, velocities: Sequence[Tensor]) -> Tensor:
        if not self.guided[self.step]:
            return velocities[0]
        return flow.guide(self.settings, *(velocities[branch] for branch in self.branch_of_context))


class BagelPainter(Painter[BagelCanvas]):
    def __init__(self, sizes: Sizes, marker_ids: tuple[int, int]) -> None:
        super().__init__()
        self.sizes, self.marker_ids = sizes, marker_ids
        transformer, latent = sizes.transformer, sizes.latent
        self.row_shape = (transformer.layers, transformer.kv_heads, 2 * transformer.head_size)
        self.embedder = LatentEmbedder(latent, transformer.width)
        self.denoiser = Denoiser(transformer, latent.values)
        self.vae = VaeDecoder(latent.vae)

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> "BagelPainter":
        return cls(Sizes.read(checkpoint.config, checkpoint.shapes), Segments(checkpoint).markers)

    def weight_table(self) -> WeightTable:
        table_shape = (self.sizes.transformer.vocabulary, self.sizes.transformer.width)
        # Of the whole embedding table, this stage keeps only the rows of the two markers.
        markers = Slot(table_shape, lambda table: self.denoiser.markers.copy_(table[list(self.marker_ids)]))
        slots = self.embedder.slots() | self.denoiser.slots() | flux_slots(self.vae.decoder)
        return WeightTable(slots | {f"{MODEL}.embed_tokens.weight": markers}, foreign=AR_ONLY)

    def start(self, settings: Settings, contexts: Sequence[Context], size: Size, seed: int) -> BagelCanvas:
        like = self.denoiser.markers  # for its device and dtype
        latent = self.sizes.latent
        distinct = {id(context): context for context in contexts}
        rows, columns = size.height // latent.stride, size.width // latent.stride
        noise = seeded_noise((rows, columns, latent.values), seed).to(like.device, non_blocking=True)
        times = flow.schedule(settings)
        return BagelCanvas(
            settings=settings,
            distinct=[Branch.of(context, self.sizes.transformer, like) for context in distinct.values()],
            branch_of_context=[list(distinct).index(id(context)) for context in contexts],
            times=times.tolist(),
            guided=flow.guided_steps(times, settings),
            embedded_times=self.embedder.embed_times(times[:-1].to(like.device, non_blocking=True)),
            latent=noise,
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
        return self.vae(from_patches(latent, self.sizes.latent.patch)).floor()
