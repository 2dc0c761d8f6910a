"""The two halves of diffusers' `AutoencoderKL`, so that each stage builds only its own."""

from contextlib import suppress

import psutil
import torch
from torch import Tensor, nn

from baton.models.demand import vae_peak
from baton.models.nn.vae_strips import decode_in_strips
from baton.models.size import VaeSizes


class VaeEncoder(nn.Module):
    def __init__(self, sizes: VaeSizes) -> None:
        from diffusers.models.autoencoders.vae import Encoder  # takes seconds, which a process that builds none saves

        super().__init__()
        self.sizes, levels = sizes, ("DownEncoderBlock2D",) * len(sizes.widths)
        self.encoder = Encoder(3, sizes.channels, levels, sizes.widths, sizes.blocks, sizes.groups)

    def forward(self, image: Tensor) -> Tensor:
        """Encodes [3, height, width] between -1 and 1 to the mean of its latent, [channels, rows, columns]."""
        return self.sizes.scale * (self.encoder(image[None])[0, : self.sizes.channels] - self.sizes.shift)


class VaeDecoder(nn.Module):
    tile: int | None = None
    """An image of more pixels than a square of this side is decoded in strips."""

    def __init__(self, sizes: VaeSizes) -> None:
        from diffusers.models.autoencoders.vae import Decoder

        super().__init__()
        self.sizes, levels = sizes, ("UpDecoderBlock2D",) * len(sizes.widths)
        self.decoder = Decoder(sizes.channels, 3, levels, sizes.widths, sizes.blocks, sizes.groups)

    def forward(self, latent: Tensor) -> Tensor:
        """Decodes [channels, rows, columns] to float32 [height, width, 3] between 0 and 255, not yet rounded."""
        image = self._decode((latent / self.sizes.scale + self.sizes.shift)[None].to(self.decoder.conv_in.weight))
        return (0.5 * image[0].float() + 0.5).clamp(0, 1).permute(1, 2, 0) * 255

    def _decode(self, latent: Tensor) -> Tensor:
        """Decodes whole if memory allows, or else in strips."""
        pixels = latent[0, 0].numel() * self.sizes.downsampling**2
        needed = vae_peak(self.sizes, pixels, decodes=True) * latent.element_size()
        is_within_tile = self.tile is None or pixels <= self.tile**2
        # A GPU raises when its memory is short. On a CPU the kernel would kill the process, so that is checked first.
        if is_within_tile and (not latent.is_cpu or needed < psutil.virtual_memory().available):
            with suppress(torch.OutOfMemoryError):
                return self.decoder(latent)
        return decode_in_strips(self.decoder, latent)
