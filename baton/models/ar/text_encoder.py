"""vLLM's Qwen model as the text encoder of an image model: it has no head, and keeps every token's hidden state."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal
from vllm.model_executor.models.qwen3 import Qwen3Model

from baton.models.ar.hidden_states import HiddenStateCache
from baton.models.ar.inputs import ItemInfo, takes_items
from baton.models.ar.qwen_vision import Vision
from baton.models.ar.slots import embedding_slots, qwen_slots
from baton.models.checkpoint import Checkpoint
from baton.models.prompt import Item
from baton.models.qwen.pictures import IMAGE
from baton.models.registry import open_family
from baton.models.weights import Slot, WeightTable


def _family_at(folder: str) -> Any:
    return open_family(Checkpoint(Path(folder)))


class WithoutNorm(nn.Module):
    """Stands for the final norm, and only adds the residual."""

    def forward(self, hidden: Tensor, residual: Tensor) -> tuple[Tensor, None]:
        return hidden + residual, None


class TextEncoder(nn.Module):
    """The encoder of a `FlowFamily`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = family = _family_at(vllm_config.model_config.model)
        self.model: Any = Qwen3Model(vllm_config=vllm_config, prefix="model")
        if family.skips_last_layer:
            self.model.norm = WithoutNorm()
        attention = self.model.layers[0].self_attn.attn
        self.hidden_state_cache = HiddenStateCache(family.row_shape, attention, family.layers, vllm_config)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor | None = None,
        intermediate_tensors: Any = None,
    ) -> Tensor:
        hidden = self.model(input_ids, positions, None, inputs_embeds)
        self.hidden_state_cache(hidden)
        return hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Zeros, since nobody reads the token that the engine samples after a prompt."""
        return hidden_states.new_zeros(len(hidden_states), self.model.vocab_size)

    def slots(self) -> dict[str, Slot]:
        prefix = self.family.prefix_of("embed_tokens.weight")
        slots = embedding_slots(f"{prefix}.embed_tokens", self.model.embed_tokens)
        return slots | qwen_slots(prefix, self.model)

    def weight_table(self) -> WeightTable:
        return WeightTable(self.slots(), foreign=self.family.unread_by_encoder)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Reads the checkpoint itself, since vLLM would look for `weights` beside `model_index.json`."""
        self.weight_table().load(self.family.checkpoint)


class PictureItems(ItemInfo):
    def largest_items(self) -> Mapping[str, Item]:
        family = _family_at(self.ctx.model_config.model)
        return {IMAGE: family.preprocessor.item_of(np.zeros((*family.largest_seen, 3), np.uint8))}


@takes_items(PictureItems)
class PictureEncoder(TextEncoder, SupportsMultiModal, SupportsMRoPE):
    """An encoder that also reads pictures, as Qwen2.5-VL does. Its family has a `preprocessor` and a `largest_seen`."""

    embed_input_ids = SupportsMultiModal.embed_input_ids

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config)
        self.vision = Vision(self.family.encoder["vision_config"], self.family.preprocessor, vllm_config.quant_config)

    def get_language_model(self) -> Any:
        return self.model

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        return self.vision.positions(len(input_tokens), mm_features)

    def embed_multimodal(self, image: Sequence[Tensor] = ()) -> list[Tensor]:
        return [self.vision(pixels) for pixels in image]

    def slots(self) -> dict[str, Slot]:
        return super().slots() | self.vision.slots(self.family.prefix_of("patch_embed.proj.weight"))
