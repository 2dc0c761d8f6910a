"""A VAE decode in tiles, for when memory is short. Tensors are [1, channels, rows, columns].

Tiles that are decoded apart would each have their own norms, and so give another picture. Here every layer goes over
the image in strips, with the whole image's statistics, and only its input and output are ever whole.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

STRIP_ROWS = 32


def decode_in_strips(decoder: Any, latent: Tensor) -> Tensor:
    hidden = decoder.mid_block(decoder.conv_in(latent))
    for level in decoder.up_blocks:
        for block in level.resnets:
            inner = _by_strips(_normed(block.norm1, block.conv1, hidden), hidden)
            hidden = _by_strips(block.conv_shortcut, hidden) if block.conv_shortcut else hidden
            _by_strips(_normed(block.norm2, block.conv2, inner), inner, onto=hidden)
            del inner
        for upsampler in level.upsamplers or ():
            hidden = _by_strips(upsampler, hidden)
    return _by_strips(_normed(decoder.conv_norm_out, decoder.conv_out, hidden), hidden)


def _normed(norm: nn.GroupNorm, convolution: nn.Conv2d, whole: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that applies norm, activation and convolution to a strip, with the statistics of `whole`."""
    groups = whole.chunk(norm.num_groups, 1)
    moments = torch.stack([torch.stack(torch.var_mean(group.float(), correction=0)) for group in groups])
    variance, mean = moments.repeat_interleave(norm.num_channels // norm.num_groups, 0).T[..., None, None]
    scale = norm.weight[:, None, None] * (variance + norm.eps).rsqrt()
    return lambda strip: convolution(silu((strip - mean) * scale + norm.bias[:, None, None]).to(strip.dtype))


def _by_strips(layer: Callable[[Tensor], Tensor], whole: Tensor, onto: Tensor | None = None) -> Tensor:
    """Adds `layer`'s output to `onto`, or to zeros, strip by strip. It may look one row up and down, and enlarge."""
    rows = whole.shape[2]
    for start in range(0, rows, STRIP_ROWS):
        above, stop = min(start, 1), min(start + STRIP_ROWS, rows)
        done = layer(whole[:, :, start - above : stop + 1])
        zoom = done.shape[3] // whole.shape[3]
        if onto is None:
            onto = done.new_zeros(1, done.shape[1], zoom * rows, done.shape[3])
        onto[:, :, zoom * start : zoom * stop] += done[:, :, zoom * above : zoom * (above + stop - start)]
    assert onto is not None
    return onto
