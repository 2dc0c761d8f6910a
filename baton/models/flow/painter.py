"""Steps a denoiser of diffusers' own class. Time is the share of noise, and runs from 1 to 0."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from baton.kernels.foreign_attention import native_attention
from baton.models.checkpoint import Checkpoint
from baton.models.flow.family import PATCH, FlowFamily, Settings
from baton.models.nn.layers import seeded_noise
from baton.models.nn.linear import adopt_projections, slots_of
from baton.models.painter import Canvas, Context, Painter
from baton.models.size import Size
from baton.models.weights import Slot, WeightTable


@dataclass(eq=False, kw_only=True)
class FlowCanvas(Canvas):
    """Its latent is [channels, rows, columns], as are those of the pictures that it edits."""

    settings: Settings
    texts: Sequence[Tensor]  # [rows, width]: the prompt's, then the negative prompt's
    pictures: Sequence[Tensor]

    @property
    def branches(self) -> int:
        return 2 if self.guided[self.step] else 1

    @property
    def tokens(self) -> int:
        patches = sum(latent[0].numel() for latent in (self.latent, *self.pictures)) // PATCH**2
        return sum(patches + len(text) for text in self.texts[: self.branches])

    def combine(self, velocities: Sequence[Tensor]) -> Tensor:
        return self.guide(*velocities) if len(velocities) > 1 else velocities[0]

    @abstractmethod
    def guide(self, main: Tensor, negative: Tensor) -> Tensor: ...


class FlowPainter(Painter[FlowCanvas]):
    family_class: ClassVar[type[FlowFamily]]
    canvas_class: ClassVar[type[FlowCanvas]]
    denoiser_class: ClassVar[str]  # its name in diffusers, which takes seconds to import
    channels: int  # of a latent

    def __init__(self, family: FlowFamily) -> None:
        super().__init__()
        self.family, self.row_shape = family, family.row_shape
        self.transformer = resolve_name(f"diffusers:{self.denoiser_class}").from_config(family.denoiser)
        adopt_projections(self.transformer, "transformer", family.denoiser_demand().quantised)

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> Self:
        return cls(cls.family_class(checkpoint))

    @abstractmethod
    def vae_slots(self) -> dict[str, Slot]: ...

    @abstractmethod
    def velocities(self, canvases: Sequence[FlowCanvas], texts: Sequence[Tensor], times: Tensor) -> Sequence[Tensor]:
        """Runs the denoiser for canvases of one shape, each with a text and a time from 1,000 to 0."""

    def text_rows(self, states: Tensor) -> Tensor:
        """Those of a context's hidden states that the denoiser reads."""
        return states

    def encode(self, picture: Tensor) -> Tensor:
        """Encodes 8-bit [height, width, 3] to a latent. Called only if the model edits."""
        raise NotImplementedError

    def weight_table(self) -> WeightTable:
        slots = slots_of(self.transformer, "transformer") | self.vae_slots()
        return WeightTable(slots, foreign=self.family.unread_by_painter)

    def start(self, settings: Settings, contexts: Sequence[Context], size: Size, seed: int) -> FlowCanvas:
        texts = [self.text_rows(context.hidden_states(self.family.width)) for context in contexts]
        device, cell = texts[0].device, self.family.stride // PATCH
        noise = seeded_noise((self.channels, size.height // cell, size.width // cell), seed)
        schedule = self._schedule(settings.steps, noise[0].numel() // PATCH**2)
        progress = ((1000 - schedule.timesteps) / 1000).tolist()
        return self.canvas_class(
            latent=noise.to(device),
            times=schedule.sigmas.tolist(),
            embedded_times=schedule.timesteps.to(device),
            guided=[len(texts) > 1 and done <= settings.guided_until for done in progress],
            settings=settings,
            texts=texts,
            pictures=[self.encode(torch.tensor(picture, device=device)) for picture in settings.pictures],
        )

    def step(self, canvases: Sequence[FlowCanvas]) -> None:
        """Runs the denoiser once for each shape. In one call, smaller ones would be padded, or get wrong rope."""
        by_shape = defaultdict[tuple[torch.Size, ...], list[FlowCanvas]](list)
        for canvas in canvases:
            by_shape[tuple(latent.shape for latent in (canvas.latent, *canvas.pictures))].append(canvas)
        for alike in by_shape.values():
            rows = [canvas for canvas in alike for _ in range(canvas.branches)]
            texts = [text for canvas in alike for text in canvas.texts[: canvas.branches]]
            times = torch.stack([canvas.embedded_times[canvas.step] for canvas in rows])
            with native_attention(texts[0], alike[0].tokens // alike[0].branches):
                velocities = iter(self.velocities(rows, texts, times))
            for canvas in alike:
                canvas.advance([next(velocities).float() for _ in range(canvas.branches)])

    def _schedule(self, steps: int, tokens: int) -> Any:
        """The checkpoint's scheduler, with its times set. If it shifts them by size, it does so along a line."""
        scheduler = resolve_name("diffusers:FlowMatchEulerDiscreteScheduler").from_config(self.family.scheduler)
        config = scheduler.config
        reach = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        if steps == 1:  # there is nothing to stretch to the last time, and the scheduler would divide by zero
            scheduler.register_to_config(shift_terminal=None)
        evenly = torch.linspace(1, 1 / steps, steps, dtype=torch.float64, device="cpu").tolist()
        scheduler.set_timesteps(sigmas=evenly, mu=config.base_shift + reach * (config.max_shift - config.base_shift))
        return scheduler
