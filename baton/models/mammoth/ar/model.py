"""MammothModa2's class for vLLM: chats as Qwen2.5-VL, writes grids, and keeps every token's hidden state."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal

from baton.models.ar.inputs import ItemInfo, takes_items
from baton.models.ar.qwen_vision import Vision
from baton.models.ar.slots import embedding_slots
from baton.models.mammoth.ar.layers import Decoder
from baton.models.mammoth.ar.state import MammothState
from baton.models.mammoth.family import DIFFUSION_ONLY, Mammoth
from baton.models.prompt import Item
from baton.models.qwen.pictures import IMAGE
from baton.models.weights import WeightTable


class MammothItems(ItemInfo):
    def largest_items(self) -> Mapping[str, Item]:
        preprocessor = Mammoth.at(self.ctx.model_config.model).preprocessor
        tokens = min(preprocessor.max_pixels // preprocessor.stride**2, self.ctx.model_config.max_model_len)
        side = preprocessor.stride * math.ceil(math.sqrt(tokens))
        return {IMAGE: preprocessor.item_of(np.zeros((side, side, 3), np.uint8))}


@takes_items(MammothItems)
class MammothForCausalLM(nn.Module, SupportsMultiModal, SupportsMRoPE):
    requires_raw_input_tokens = True  # the ids choose the expert

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = Mammoth.at(vllm_config.model_config.model)
        self.sizes = sizes = self.family.sizes.language
        self.vision = Vision(
            self.family.checkpoint.config["llm_config"]["vision_config"],
            self.family.preprocessor,
            vllm_config.quant_config,
        )
        self.decoder = Decoder(sizes, vllm_config)
        self.lm_head = ParallelLMHead(sizes.text_vocabulary, sizes.width, prefix="lm_head")
        self.gen_head = ParallelLMHead(sizes.gen_vocabulary, sizes.width, prefix="gen_head")
        self.text_logits = LogitsProcessor(sizes.text_vocabulary)
        self.gen_logits = LogitsProcessor(sizes.gen_vocabulary)

    @staticmethod
    def get_model_state_cls() -> type[MammothState]:
        return MammothState

    def get_language_model(self) -> Decoder:
        return self.decoder

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        return self.vision.positions(len(input_tokens), mm_features)

    def embed_multimodal(self, image: Sequence[Tensor] = ()) -> list[Tensor]:
        return [self.vision(pixels) for pixels in image]

    def forward(
        self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor, intermediate_tensors: Any = None
    ) -> Tensor:
        return self.decoder(input_ids, inputs_embeds, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits for a chat, in which generation tokens are forbidden."""
        return pad(self.text_logits(self.lm_head, hidden_states), (0, self.sizes.gen_vocabulary), value=-torch.inf)

    def compute_gen_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits of the generation vocabulary alone, for a grid."""
        return self.gen_logits(self.gen_head, hidden_states)

    def weight_table(self) -> WeightTable:
        heads = embedding_slots("llm_model.lm_head", self.lm_head)
        heads |= embedding_slots("llm_model.gen_head", self.gen_head)
        vision = self.vision.slots("llm_model.model.visual")
        return WeightTable(vision | self.decoder.slots() | heads, foreign=DIFFUSION_ONLY)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.weight_table().load(self.family.checkpoint, weights)
