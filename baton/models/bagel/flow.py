"""BAGEL's schedule and guidance. Time runs from 1 (noise) to 0 (image)."""

import torch
from torch import Tensor

from baton.models.bagel.settings import Settings


def schedule(settings: Settings) -> Tensor:
    """The times from 1 to 0, [points]. A shift above 1 puts more of them near the noise."""
    uniform = torch.linspace(1, 0, settings.points, dtype=torch.float32, device="cpu")
    return settings.shift * uniform / (1 + (settings.shift - 1) * uniform)


def guided_steps(times: Tensor, settings: Settings) -> list[bool]:
    """Whether each step is guided.

    The times are compared in float32, as the authors do, since an end of the interval may fall on one of them.
    """
    low, high = settings.interval
    return ((low < times[:-1]) & (times[:-1] <= high) & (settings.text_scale > 1)).tolist()


def guide(settings: Settings, main: Tensor, no_text: Tensor, no_image: Tensor | None = None) -> Tensor:
    """The velocity of a guided step of one image, from those of its contexts, each [tokens, values]."""

    def guide_by_image(velocity: Tensor) -> Tensor:
        return velocity if no_image is None else no_image + settings.image_scale * (velocity - no_image)

    def renorm(velocity: Tensor) -> Tensor:
        dims = (0, 1) if settings.renorm == "global" else (1,)
        ratio = main.norm(dim=dims, keepdim=True) / (velocity.norm(dim=dims, keepdim=True) + 1e-8)
        return velocity * ratio.clamp(settings.renorm_min, 1)

    text_guided = no_text + settings.text_scale * (main - no_text)
    if settings.renorm == "text_channel":
        return guide_by_image(renorm(text_guided))
    return renorm(guide_by_image(text_guided))
