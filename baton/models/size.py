"""The size that a client asks for, the nearest that a model can draw, and the sizes of a VAE."""

from dataclasses import dataclass
from typing import NamedTuple


class Size(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class SizeWish:
    """The size that a client asks for. Whatever is left out follows from the model's default size."""

    width: int | None = None
    height: int | None = None
    aspect: float | None = None  # width over height

    def resolve(self, default: Size, stride: int, longest: int) -> Size:
        """The nearest size of the wished shape whose sides are multiples of `stride`, up to `longest`."""
        aspect = self.aspect or default.width / default.height
        if self.width:
            height, width = self.height or self.width / aspect, float(self.width)
        elif self.height:
            height, width = self.height, self.height * aspect
        else:
            height, width = max(default) / max(aspect, 1), max(default) * min(aspect, 1)
        scale = min(1, longest / max(height, width))
        return Size(*(stride * max(1, round(side * scale / stride)) for side in (height, width)))


@dataclass(frozen=True)
class VaeSizes:
    channels: int
    widths: tuple[int, ...]
    blocks: int
    groups: int
    scale: float
    shift: float

    @property
    def downsampling(self) -> int:
        return 2 ** (len(self.widths) - 1)
