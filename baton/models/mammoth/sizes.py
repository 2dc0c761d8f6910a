"""Every size of a MammothModa2 checkpoint, from its `config.json`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.errors import StartError
from baton.models.size import VaeSizes, hidden_row_shape


@dataclass(frozen=True)
class LanguageSizes:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    eps: float
    positions: int
    rope_theta: float
    rope_sections: tuple[int, ...]
    text_vocabulary: int  # ids from here on are generation tokens
    gen_vocabulary: int
    expert_layers: range  # those in which generation tokens have an MLP of their own

    @property
    def row_shape(self) -> tuple[int, int, int]:
        return hidden_row_shape(self.width, self.kv_heads, self.width // self.heads)


@dataclass(frozen=True)
class QFormerSizes:
    layers: int
    width: int
    heads: int
    queries: int

    @property
    def mlp_width(self) -> int:
        return _round_up(4 * self.width, 256)


@dataclass(frozen=True)
class DitSizes:
    layers: int
    refiner_layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    eps: float
    rope_axes: tuple[int, ...]
    channels: int
    patch: int
    time_scale: float

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def time_width(self) -> int:
        return min(self.width, 1024)


@dataclass(frozen=True)
class Sizes:
    language: LanguageSizes
    qformer: QFormerSizes
    dit: DitSizes
    vae: VaeSizes
    conditions: tuple[str, ...]  # which of "text" and "image" rows the DiT reads

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Sizes":
        if (kind := config.get("llm_config", {}).get("model_type", "")).startswith("mammothmoda2_qwen3"):
            raise StartError(f"MammothModa2-Dev, whose language model is {kind}, is not supported: serve the Preview")
        try:
            language = _language(config["llm_config"] | config["llm_config"].get("text_config", {}))
            refiner = config["gen_image_condition_refiner_config"]
            heads = refiner.get("num_heads") or max(1, language.width // 128)
            qformer = QFormerSizes(refiner["num_layers"], language.width, heads, refiner.get("num_queries", 128))
            conditions = _conditions(config.get("gen_condition_mode", "text_image"))
            return cls(
                language,
                qformer,
                _dit(config["gen_dit_config"]),
                VaeSizes.of_diffusers(config["gen_vae_config"]),
                conditions,
            )
        except KeyError as error:
            raise StartError(f"This MammothModa2 checkpoint's config.json lacks {error}") from None

    @property
    def stride(self) -> int:
        """The side of one of the DiT's tokens, in pixels of the image."""
        return self.dit.patch * self.vae.downsampling


def _language(text: Mapping[str, Any]) -> LanguageSizes:
    return LanguageSizes(
        layers=text["num_hidden_layers"],
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        eps=text["rms_norm_eps"],
        positions=text["max_position_embeddings"],
        rope_theta=text["rope_theta"],
        rope_sections=tuple(text["rope_scaling"]["mrope_section"]),
        text_vocabulary=text["gen_vocab_start_index"],
        gen_vocabulary=text["gen_vocab_size"],
        expert_layers=_expert_layers(str(text["moe_type"]), text["num_hidden_layers"]),
    )


def _expert_layers(moe_type: str, layers: int) -> range:
    if moe_type == "none":
        return range(0)
    if moe_type == "ffn":
        return range(layers)
    if bounds := re.fullmatch(r"ffn-(\d+):(\d+)", moe_type):
        return range(int(bounds[1]), int(bounds[2]))
    raise StartError(f"The moe_type {moe_type!r} is not supported; Baton runs none, ffn and ffn-a:b")


def _conditions(mode: str) -> tuple[str, ...]:
    if mode not in ("text", "image", "text_image"):
        raise StartError(f"The gen_condition_mode {mode!r} is not supported; Baton runs text, image and text_image")
    return tuple(mode.split("_"))


def _dit(dit: Mapping[str, Any]) -> DitSizes:
    """Reads the DiT's sizes, except `text_feat_dim`: it takes the language model's width, whatever that key says."""
    inner = int(4 * dit["hidden_size"] * (dit.get("ffn_dim_multiplier") or 1))
    return DitSizes(
        layers=dit["num_layers"],
        refiner_layers=dit["num_refiner_layers"],
        width=dit["hidden_size"],
        mlp_width=_round_up(inner, dit["multiple_of"]),
        heads=dit["num_attention_heads"],
        kv_heads=dit["num_kv_heads"],
        eps=dit["norm_eps"],
        rope_axes=tuple(dit["axes_dim_rope"]),
        channels=dit["in_channels"],
        patch=dit["patch_size"],
        time_scale=dit.get("timestep_scale", 1.0),
    )


def _round_up(number: int, multiple: int) -> int:
    return multiple * math.ceil(number / multiple)
