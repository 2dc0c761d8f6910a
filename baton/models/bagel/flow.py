"""BAGEL's schedule and guidance. Time runs from 1 (noise) to 0 (image)."""

import torch
from torch import Tensor

from baton.models.bagel.settings import Settings


def schedule(settings: Settings) -> Tensor:
    uniform = torch.linspace(1, 0, settings.points, dtype=torch.float32, device="cpu")
    return settings.shift * uniform / (1 + (settings.shift - 1) * uniform)


def guided_steps(times: Tensor, settings: Settings) -> list[bool]:
    """Compared in float32, as the authors do: an end of the interval may fall on a point of the schedule."""
    low, high = settings.interval
    return ((low < times[:-1]) & (times[:-1] <= high) & (settings.text_scale > 1)).tolist()


def guide(settings: Settings, main: Tensor, no_text: Tensor, no_image: Tensor | None = None) -> Tensor:
    """The velocity of a guided step of one image, from those of its contexts, each [tokens, values]."""

    def mix(velocity: Tensor) -> Tensor:
        return velocity if no_image is None else no_image + settings.image_scale * (velocity - no_image)

    def renorm(velocity: Tensor) -> Tensor:
        over = (0, 1) if settings.renorm == "global" else (1,)
        ratio = main.norm(dim=over, keepdim=True) / (velocity.norm(dim=over, keepdim=True) + 1e-8)
        return velocity * ratio.clamp(settings.renorm_min, 1)

    pushed = no_text + settings.text_scale * (main - no_text)
    return mix(renorm(pushed)) if settings.renorm == "text_channel" else renorm(mix(pushed))
