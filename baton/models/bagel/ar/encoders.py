"""The two encoders of an input image. Each turns 8-bit [height, width, 3] into [tokens, width]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear

from baton.kernels.attention import attend
from baton.models.ar.slots import linear_slots, qkv_slots
from baton.models.bagel.latents import LatentEmbedder, PositionTable, normalise
from baton.models.bagel.sizes import LatentSizes, VitSizes
from baton.models.bagel.vae_names import flux_slots
from baton.models.nn.layers import to_patches
from baton.models.nn.vae import VaeEncoder
from baton.models.weights import Slot, module_slots

VIT = "vit_model.vision_model"
EPS = 1e-6


class Mlp(nn.Module):
    def __init__(self, width_in: int, inner: int, width_out: int, prefix: str, quantisation: Any = None) -> None:
        super().__init__()
        options = {"quant_config": quantisation, "return_bias": False}
        self.fc1 = ColumnParallelLinear(width_in, inner, prefix=f"{prefix}.fc1", **options)
        self.fc2 = RowParallelLinear(inner, width_out, prefix=f"{prefix}.fc2", **options)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(gelu(self.fc1(hidden), approximate="tanh"))

    def slots(self, name: str) -> dict[str, Slot]:
        return linear_slots(f"{name}.fc1", self.fc1) | linear_slots(f"{name}.fc2", self.fc2)


class VitLayer(nn.Module):
    def __init__(self, sizes: VitSizes, prefix: str, quantisation: Any) -> None:
        super().__init__()
        options = {"quant_config": quantisation, "return_bias": False}
        width, head_size = sizes.width, sizes.width // sizes.heads
        self.attention_norm = nn.LayerNorm(width, EPS)
        self.qkv = QKVParallelLinear(width, head_size, sizes.heads, prefix=f"{prefix}.qkv", **options)
        self.out = RowParallelLinear(width, width, prefix=f"{prefix}.out", **options)
        self.mlp_norm = nn.LayerNorm(width, EPS)
        self.mlp = Mlp(width, sizes.mlp_width, width, f"{prefix}.mlp", quantisation)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(1, (-1, self.qkv.head_size))
        hidden = hidden + self.out(attend(*heads.chunk(3, 1)))
        return hidden + self.mlp(self.mlp_norm(hidden))

    def slots(self, name: str) -> dict[str, Slot]:
        return {
            **module_slots(f"{name}.layer_norm1.", self.attention_norm),
            **qkv_slots([f"{name}.self_attn.{part}_proj" for part in "qkv"], self.qkv),
            **linear_slots(f"{name}.self_attn.out_proj", self.out),
            **module_slots(f"{name}.layer_norm2.", self.mlp_norm),
            **self.mlp.slots(f"{name}.mlp"),
        }


class VitEncoder(nn.Module):
    """SigLIP, run at the image's own shape, and the connector that brings its output to the transformer's width."""

    def __init__(self, sizes: VitSizes, width: int, prefix: str, quantisation: Any) -> None:
        super().__init__()
        self.patch = sizes.patch
        self.project = nn.Linear(3 * sizes.patch**2, sizes.width)
        self.positions = PositionTable(sizes.side, sizes.width)
        self.layers = nn.Sequential(
            *(VitLayer(sizes, f"{prefix}.layers.{index}", quantisation) for index in range(sizes.layers))
        )
        self.norm = nn.LayerNorm(sizes.width, EPS)
        self.connector = Mlp(sizes.width, width, width, f"{prefix}.connector")
        self.token_positions = PositionTable(sizes.side, width)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = to_patches(normalise(pixels, self.project.weight.dtype), self.patch)
        grid = patches.shape[:2]
        hidden = self.layers((self.project(patches) + self.positions(*grid)).flatten(0, 1))
        return self.connector(self.norm(hidden)) + self.token_positions(*grid).flatten(0, 1)

    def slots(self) -> dict[str, Slot]:
        slots = {
            **module_slots(f"{VIT}.embeddings.patch_embedding.", self.project),
            **module_slots(f"{VIT}.embeddings.position_embedding.", self.positions),
            **module_slots(f"{VIT}.post_layernorm.", self.norm),
            **self.connector.slots("connector"),
            "vit_pos_embed.pos_embed": Slot.of(self.token_positions.weight),
        }
        for index, layer in enumerate(layer for layer in self.layers if isinstance(layer, VitLayer)):
            slots |= layer.slots(f"{VIT}.encoder.layers.{index}")
        return slots


class LatentEncoder(nn.Module):
    """Encodes an image as clean latent tokens.

    It takes the mean of the VAE's distribution where the authors sample from it, so that the seed decides the result.
    """

    def __init__(self, sizes: LatentSizes, width: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.vae = VaeEncoder(sizes.vae)
        self.embedder = LatentEmbedder(sizes, width)

    def forward(self, pixels: Tensor) -> Tensor:
        latent = self.vae(normalise(pixels, self.embedder.project.weight.dtype))
        time = self.embedder.embed_times(torch.zeros(1, dtype=torch.float32, device=pixels.device))[0]
        return self.embedder(to_patches(latent, self.sizes.patch), time)

    def slots(self) -> dict[str, Slot]:
        return flux_slots(self.vae.encoder) | self.embedder.slots()
