"""Qwen-Image's diffusion stage."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from torch.nn.utils.rnn import pad_sequence

from baton.models.flow.family import PATCH
from baton.models.flow.painter import FlowCanvas, FlowPainter
from baton.models.qwen_image.family import QwenImage
from baton.models.qwen_image.vae import Vae
from baton.models.weights import Slot, module_slots


class QwenImageCanvas(FlowCanvas):
    def guide(self, main: Tensor, negative: Tensor) -> Tensor:
        """Guides, and scales each token's velocity back to the length that it had."""
        main, negative = pixel_unshuffle(main, PATCH), pixel_unshuffle(negative, PATCH)
        guided = negative + self.settings.scale * (main - negative)
        return pixel_shuffle(guided * (main.norm(dim=0) / guided.norm(dim=0)), PATCH)


class QwenImagePainter(FlowPainter):
    family_class, canvas_class, denoiser_class = QwenImage, QwenImageCanvas, "QwenImageTransformer2DModel"

    def __init__(self, family: QwenImage) -> None:
        super().__init__(family)
        self.vae = Vae(family.vae, encodes=family.edits)
        self.channels, self._skipped_rows = self.vae.channels, family.skipped_rows
        rope = self.transformer.pos_embed
        with torch.device("cpu"):  # its tables are not weights, and would stay on the meta device
            self.transformer.pos_embed = type(rope)(rope.theta, rope.axes_dim, rope.scale_rope)

    def vae_slots(self) -> dict[str, Slot]:
        return module_slots("vae.", self.vae)

    def text_rows(self, states: Tensor) -> Tensor:
        return states[self._skipped_rows :]

    def encode(self, picture: Tensor) -> Tensor:
        return self.vae.encode(picture)

    def velocities(self, canvases: Sequence[FlowCanvas], texts: Sequence[Tensor], times: Tensor) -> Sequence[Tensor]:
        first, mask = canvases[0], None
        shapes = [(1, latent.shape[1] // PATCH, latent.shape[2] // PATCH) for latent in (first.latent, *first.pictures)]
        tokens = torch.stack([torch.cat([*map(_tokens, (one.latent, *one.pictures))]) for one in canvases])
        if len(set(map(len, texts))) > 1:
            mask = pad_sequence([text.new_ones(len(text), dtype=torch.bool) for text in texts], batch_first=True)
        padded = pad_sequence(list(texts), batch_first=True)
        [result] = self.transformer(
            tokens.to(padded.dtype), padded, mask, times / 1000, [shapes] * len(canvases), return_dict=False
        )
        _, rows, columns = shapes[0]
        return pixel_shuffle(result[:, : rows * columns].mT.unflatten(2, (rows, columns)), PATCH).unbind()

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae.decode(latent).round()


def _tokens(latent: Tensor) -> Tensor:
    """Cuts [channels, rows, columns] into [tokens, values]. Within a token, the channel runs slowest."""
    return pixel_unshuffle(latent, PATCH).flatten(1).T
