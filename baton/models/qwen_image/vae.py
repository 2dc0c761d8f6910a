"""Qwen-Image's VAE, which is one for films, on single frames."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d


class OnOneFrame(nn.Module):
    """Stands for a causal convolution in time, of whose kernel only the last slice meets the first frame."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, frames: Tensor) -> Tensor:
        return conv2d(frames[:, :, 0], self.weight[:, :, -1], self.bias, padding="same")[:, :, None]


class Vae(nn.Module):
    """Calls the parts of diffusers' class, whose own methods keep state that two threads could not share."""

    def __init__(self, config: Mapping[str, Any], encodes: bool) -> None:
        from diffusers import AutoencoderKLQwenImage  # takes seconds, which a process that builds none saves

        super().__init__()
        whole = AutoencoderKLQwenImage.from_config(dict(config))
        for name, layer in list(whole.named_modules()):
            if isinstance(layer, nn.Conv3d):
                whole.set_submodule(name, OnOneFrame(layer))
        self.channels, self._statistics = whole.config.z_dim, [whole.config.latents_mean, whole.config.latents_std]
        self.post_quant_conv, self.decoder = whole.post_quant_conv, whole.decoder
        if encodes:
            self.encoder, self.quant_conv = whole.encoder, whole.quant_conv

    def encode(self, picture: Tensor) -> Tensor:
        """Encodes 8-bit [height, width, 3] to the mean of its latent, [channels, rows, columns]."""
        frames = (picture.permute(2, 0, 1) / 127.5 - 1)[None, :, None].to(self.quant_conv.weight.dtype)
        mean, deviation = self._statistics_on(picture.device)
        return (self.quant_conv(self.encoder(frames))[0, : self.channels, 0] - mean) / deviation

    def decode(self, latent: Tensor) -> Tensor:
        """Decodes [channels, rows, columns] to float32 [height, width, 3] between 0 and 255, not yet rounded."""
        mean, deviation = self._statistics_on(latent.device)
        frames = (latent * deviation + mean)[None, :, None].to(self.post_quant_conv.weight.dtype)
        image = self.decoder(self.post_quant_conv(frames))[0, :, 0]
        return (0.5 * image.float() + 0.5).clamp(0, 1).permute(1, 2, 0) * 255

    def _statistics_on(self, device: torch.device) -> Tensor:
        return torch.tensor(self._statistics, dtype=torch.float32, device=device)[:, :, None, None]
