"""The pictures that the model learns: one flat shape on a flat background."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pixel_unshuffle

Colour = tuple[float, ...]

COLOURS: dict[str, Colour] = {
    "red": (225, 25, 25),
    "green": (25, 170, 45),
    "blue": (25, 55, 225),
    "yellow": (250, 230, 25),
    "orange": (250, 145, 15),
    "purple": (135, 30, 165),
    "pink": (250, 155, 195),
    "black": (15, 15, 15),
    "grey": (128, 128, 128),
    "white": (255, 255, 255),
}
SHAPES = ("circle", "square", "triangle")
PLACES = {  # across and down
    "middle": (0, 0),
    "left": (-1, 0),
    "right": (1, 0),
    "top": (0, -1),
    "bottom": (0, 1),
    "top left": (-1, -1),
    "top right": (1, -1),
    "bottom left": (-1, 1),
    "bottom right": (1, 1),
}


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: Colour
    background: Colour
    x: float  # of the shape's middle, as a share of the width
    y: float
    radius: float  # as a share of the shorter side


def render(scenes: Sequence[Scene], height: int, width: int) -> Tensor:
    """[scenes, 3, height, width] between -1 and 1, with edges smoothed over one pixel."""
    across, down = torch.arange(width) + 0.5, torch.arange(height)[:, None] + 0.5
    coverage = torch.empty(len(scenes), 1, height, width)
    for index, scene in enumerate(scenes):
        x, y, radius = (across - scene.x * width).abs(), down - scene.y * height, scene.radius * min(height, width)
        if scene.shape == "circle":
            outside = torch.hypot(x, y) - radius
        elif scene.shape == "square":
            outside = torch.maximum(x, y.abs()) - 0.92 * radius
        else:
            outside = torch.maximum((2 * x - y - radius) / 5**0.5, y - radius)
        coverage[index] = (0.5 - outside).clamp(0, 1)
    colours = torch.tensor([(scene.background, scene.colour) for scene in scenes])[..., None, None] / 127.5 - 1
    return torch.lerp(colours[:, 0], colours[:, 1], coverage)


def to_latent(images: Tensor) -> Tensor:
    """[images, 16, height / 8, width / 8]: each cell's four quarters, as red, green, blue and their mean.

    The VAE learns to give and take exactly this, so the transformer can be trained without running it.
    """
    quarters = avg_pool2d(images, 4)
    return pixel_unshuffle(torch.cat([quarters, quarters.mean(1, keepdim=True)], 1), 2)
