"""Every size of a BAGEL checkpoint, from its configuration and its tensors' shapes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.errors import StartError
from baton.models.checkpoint import Shape
from baton.models.size import VaeSizes


@dataclass(frozen=True)
class TransformerSizes:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int
    rope_theta: float
    eps: float

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class VitSizes:
    layers: int
    width: int
    mlp_width: int
    heads: int
    patch: int  # pixels a side
    side: int  # patches a side of the position tables


@dataclass(frozen=True)
class LatentSizes:
    vae: VaeSizes
    patch: int  # latent pixels a side of one token
    side: int  # tokens a side of the position table

    @property
    def stride(self) -> int:
        """The side of one token, in pixels of the image."""
        return self.patch * self.vae.downsampling

    @property
    def values(self) -> int:
        """How many numbers of the latent one token holds."""
        return self.vae.channels * self.patch**2

    @property
    def longest(self) -> int:
        """The longest side of an image, in pixels."""
        return self.stride * self.side


@dataclass(frozen=True)
class Sizes:
    transformer: TransformerSizes
    vit: VitSizes
    latent: LatentSizes

    @classmethod
    def read(cls, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> "Sizes":
        try:
            return cls(_transformer(config["llm_config"]), _vit(config), _latent(config, shapes))
        except KeyError as error:
            raise StartError(f"This BAGEL checkpoint's config.json lacks {error}") from None


def _transformer(llm: Mapping[str, Any]) -> TransformerSizes:
    return TransformerSizes(
        layers=llm["num_hidden_layers"],
        width=llm["hidden_size"],
        mlp_width=llm["intermediate_size"],
        heads=llm["num_attention_heads"],
        kv_heads=llm["num_key_value_heads"],
        vocabulary=llm["vocab_size"],
        positions=llm["max_position_embeddings"],
        rope_theta=llm["rope_theta"],
        eps=llm["rms_norm_eps"],
    )


def _vit(config: Mapping[str, Any]) -> VitSizes:
    vit = config["vit_config"]
    return VitSizes(
        layers=vit["num_hidden_layers"] - 1,  # the authors drop SigLIP's last layer, and ship no weights for it
        width=vit["hidden_size"],
        mlp_width=vit["intermediate_size"],
        heads=vit["num_attention_heads"],
        patch=vit["patch_size"],
        side=config["vit_max_num_patch_per_side"],
    )


def _latent(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> LatentSizes:
    def rows(name: str) -> int:
        if name not in shapes:
            raise StartError(f"The checkpoint lacks the tensor {name}")
        return shapes[name][0]

    vae, patch = config["vae_config"], config["latent_patch_size"]
    matches = (re.match(r"decoder\.up\.0\.block\.(\d+)\.", name) for name in shapes)
    block_indices = [int(match[1]) for match in matches if match]
    levels = vae["downsample"].bit_length()
    widths = tuple(rows(f"decoder.up.{level}.block.0.conv2.weight") for level in range(levels))
    side = math.isqrt(rows("latent_pos_embed.pos_embed"))  # config.json's max_latent_size is half of this
    # The decoder has one block more per level than `blocks` says, so that is its last block's index.
    return LatentSizes(flux_vae(vae["z_channels"], widths, blocks=max(block_indices)), patch, side)


def flux_vae(channels: int, widths: tuple[int, ...], blocks: int) -> VaeSizes:
    """The sizes of a VAE with FLUX's constants, which are in none of the checkpoint's files."""
    return VaeSizes(channels, widths, blocks, groups=32, scale=0.3611, shift=0.1159)
