"""BAGEL's class for vLLM: reads text and images with both experts, and writes text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.interfaces import SupportsMultiModal

from baton.models.ar.inputs import ItemInfo, takes_items
from baton.models.ar.slots import embedding_slots
from baton.models.bagel.ar.encoders import LatentEncoder, VitEncoder
from baton.models.bagel.ar.layers import Routing, Transformer
from baton.models.bagel.ar.state import BagelState
from baton.models.bagel.family import Bagel
from baton.models.bagel.names import DIFFUSION_ONLY, FOR_EDITING
from baton.models.bagel.segments import VAE, VIT, image_item
from baton.models.prompt import Item
from baton.models.weights import WeightTable


class BagelItems(ItemInfo):
    def largest_items(self) -> Mapping[str, Item]:
        sizes = Bagel.at(self.ctx.model_config.model).sizes
        grids = {VAE: (sizes.latent.side, sizes.latent.stride), VIT: (sizes.vit.side, sizes.vit.patch)}
        return {
            kind: image_item(kind, np.zeros((side * stride, side * stride, 3), np.uint8), stride)
            for kind, (side, stride) in grids.items()
            if kind == VIT or self.ctx.model_config.hf_config.editing
        }


@takes_items(BagelItems)
class BagelForCausalLM(nn.Module, SupportsMultiModal):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = Bagel.at(vllm_config.model_config.model)
        sizes = self.family.sizes
        width, vocabulary = sizes.transformer.width, sizes.transformer.vocabulary
        self.vit = VitEncoder(sizes.vit, width, "vit", vllm_config.quant_config)
        editing = vllm_config.model_config.hf_config.editing
        self.vae = LatentEncoder(sizes.latent, width) if editing else None
        self.transformer = Transformer(sizes.transformer, vllm_config, "transformer", editing)
        self.lm_head = ParallelLMHead(vocabulary, width, prefix="lm_head")
        self.logits_processor = LogitsProcessor(vocabulary)

    @staticmethod
    def get_model_state_cls() -> type[BagelState]:
        return BagelState

    def get_language_model(self) -> Transformer:
        return self.transformer

    def embed_multimodal(self, vae: Sequence[Tensor] = (), vit: Sequence[Tensor] = ()) -> list[Tensor]:
        """Embeds each image as [tokens, width]. vLLM passes the items of one kind at a time."""
        latents = [self.vae(pixels) for pixels in vae] if self.vae else []
        return latents + [self.vit(pixels) for pixels in vit]

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        inputs_embeds: Tensor,
        intermediate_tensors: Any = None,
        routing: Routing | None = None,
        only_cache: bool = False,
    ) -> Tensor:
        return self.transformer(inputs_embeds, positions, routing, only_cache)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def weight_table(self) -> WeightTable:
        slots = self.vit.slots()
        if self.vae:
            slots |= self.vae.slots()
        slots |= self.transformer.slots()
        slots |= embedding_slots("language_model.lm_head", self.lm_head)
        foreign = DIFFUSION_ONLY if self.vae else f"{DIFFUSION_ONLY}|{FOR_EDITING}"
        return WeightTable(slots, foreign)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.weight_table().load(self.family.checkpoint, weights)
