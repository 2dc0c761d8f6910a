"""Z-Image's diffusion stage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.models.flow.painter import FlowCanvas, FlowPainter
from baton.models.nn.vae import VaeDecoder
from baton.models.weights import Slot, module_slots
from baton.models.z_image.family import ZImage


class ZImageCanvas(FlowCanvas):
    def guide(self, main: Tensor, negative: Tensor) -> Tensor:
        guided = main + self.settings.scale * (main - negative)
        if not self.settings.most_growth:
            return guided
        return guided * (self.settings.most_growth * main.norm() / guided.norm()).clamp(max=1)


class ZImagePainter(FlowPainter):
    family_class, canvas_class, denoiser_class = ZImage, ZImageCanvas, "ZImageTransformer2DModel"

    def __init__(self, family: ZImage) -> None:
        super().__init__(family)
        self.channels, self.vae = family.vae_sizes.channels, VaeDecoder(family.vae_sizes)

    def vae_slots(self) -> dict[str, Slot]:
        return module_slots("vae.", self.vae)

    def velocities(self, canvases: Sequence[FlowCanvas], texts: Sequence[Tensor], times: Tensor) -> Sequence[Tensor]:
        """The denoiser's time runs the other way, and so does its result. It takes a latent as a film of one frame."""
        latents = [canvas.latent[:, None].to(texts[0].dtype) for canvas in canvases]
        [results] = self.transformer(latents, (1000 - times) / 1000, list(texts), return_dict=False)
        return (-torch.stack(results)[:, :, 0]).unbind()

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae(latent).round()
