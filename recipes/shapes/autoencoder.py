"""Trains the VAE without its norms, and then writes that network exactly into one that has them.

A group norm removes an image's mean and contrast, which for flat pictures is their colour. But of two channels that
hold x and -x the mean is zero, and if x is tiny, the norm divides by its epsilon alone. So a network of half the width
and no norms fits into FLUX's layout. Without norms it is also local, and can learn from small crops.
"""

from dataclasses import replace
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, smooth_l1_loss

from baton.models.bagel.vae_names import flux_slots
from baton.models.nn.vae import VaeDecoder, VaeEncoder
from baton.models.size import VaeSizes
from recipes.shapes.progress import Progress
from recipes.shapes.scenes import COLOURS, SHAPES, Scene, render, to_latent

CROP, BATCH = 32, 12
TINY, EPSILON = 2.0**-17, 1e-6


def train(sizes: VaeSizes, steps: int) -> dict[str, Tensor]:
    """The tensors of `ae.safetensors`."""
    narrow = replace(sizes, widths=tuple(width // 2 for width in sizes.widths))
    encoder, decoder = (_without_norms(half) for half in (VaeEncoder(narrow).encoder, VaeDecoder(narrow).decoder))
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-3, betas=(0.9, 0.99))
    random, progress = Random(0), Progress("autoencoder", steps, [optimiser])
    for step in range(steps):
        images = render([_crop(random) for _ in range(BATCH)], CROP, CROP)
        latents = to_latent(images)
        # The transformer's latents are never exact, so the decoder learns to look through some noise.
        noisy = latents + 0.12 * torch.rand(BATCH, 1, 1, 1) * torch.randn_like(latents)
        encoded = sizes.scale * (encoder(images)[:, : sizes.channels] - sizes.shift)
        decoded = decoder(noisy / sizes.scale + sizes.shift)
        progress.learn(step, mse_loss(encoded, latents) + smooth_l1_loss(decoded, images, beta=0.05))
    return _mirrored(encoder, VaeEncoder(sizes).encoder) | _mirrored(decoder, VaeDecoder(sizes).decoder)


def _crop(random: Random) -> Scene:
    def colour() -> tuple[float, ...]:
        return random.choice([*COLOURS.values(), COLOURS["white"], *[tuple(random.uniform(0, 255) for _ in "rgb")] * 4])

    radius = random.uniform(0.3, 1.4)
    x, y = (0.5 + random.uniform(-radius, radius) for _ in range(2))
    return Scene(random.choice(SHAPES), colour(), colour(), x, y, radius)


def _without_norms(half: nn.Module) -> nn.Module:
    half.get_submodule("mid_block").attentions = nn.ModuleList([None])  # type: ignore[list-item]
    for name, module in list(half.named_modules()):
        if isinstance(module, nn.GroupNorm):
            half.set_submodule(name, nn.Identity())
        elif isinstance(module, nn.Conv2d) and name.endswith("conv2"):
            nn.init.zeros_(module.weight)
        elif isinstance(module, nn.Conv2d) and "samplers" in name:
            module.weight.data = 0.3 * module.weight.data + nn.init.dirac_(torch.empty_like(module.weight))
    return half.to(memory_format=torch.channels_last)


@torch.no_grad()
def _mirrored(narrow: nn.Module, wide: nn.Module) -> dict[str, Tensor]:
    for parameter in wide.parameters():
        parameter.zero_()
    for name, module in wide.named_modules():
        if isinstance(module, nn.GroupNorm):
            module.weight.fill_(EPSILON**0.5 / TINY)
        elif isinstance(module, nn.Conv2d):
            weight, bias = (narrow.get_parameter(f"{name}.{kind}").data for kind in ("weight", "bias"))
            if name != "conv_out":
                weight = weight if "samplers" in name else TINY * weight  # their input has met no norm
                weight, bias = (torch.stack([part, -part], 1).flatten(0, 1) for part in (weight, TINY * bias))
            module.weight[:, :: 1 if name == "conv_in" else 2] = weight
            module.get_parameter("bias").copy_(bias)
    return {name: slot.target for name, slot in flux_slots(wide).items() if slot.target is not None}
