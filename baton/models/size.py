"""The size that a client asks for, the nearest that a model can draw, and sizes that families share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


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

    def resolve_natively(self, default: Size, stride: int, longest: int, smallest: Size | None) -> tuple[Size, Size]:
        """The size to draw, and the size to deliver. They differ if the wish is for less than `smallest`."""
        wished = self.resolve(default, stride, longest)
        if smallest is None or max(wished) >= max(smallest):
            return wished, wished
        return SizeWish(aspect=wished.width / wished.height).resolve(smallest, stride, longest), wished


@dataclass(frozen=True)
class VaeSizes:
    channels: int
    widths: tuple[int, ...]
    blocks: int
    groups: int
    scale: float
    shift: float

    @classmethod
    def of_diffusers(cls, config: Mapping[str, Any]) -> "VaeSizes":
        """Reads the configuration of an `AutoencoderKL`."""
        shape = tuple(config["block_out_channels"]), config["layers_per_block"], config["norm_num_groups"]
        return cls(config["latent_channels"], *shape, config["scaling_factor"], config.get("shift_factor") or 0)

    @property
    def downsampling(self) -> int:
        return 2 ** (len(self.widths) - 1)


def hidden_row_shape(width: int, kv_heads: int, head_size: int) -> tuple[int, int, int]:
    """The shape of a hidden state in the KV cache: [layers, KV heads, key and value], padded at its end."""
    return math.ceil(width / (kv_heads * 2 * head_size)), kv_heads, 2 * head_size
