"""Qwen3-TTS's class for vLLM: vLLM's own Qwen3 as the talker, with the predictor in the place of a sampler."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3 import Qwen3Model

from baton.models.ar.slots import qwen_slots
from baton.models.nn.linear import Linear
from baton.models.qwen_tts.ar.state import QwenTtsState
from baton.models.qwen_tts.encoder import ClipEncoder
from baton.models.qwen_tts.family import QwenTts
from baton.models.qwen_tts.predictor import Predictor
from baton.models.weights import WeightTable, module_slots


class QwenTtsTalker(nn.Module):
    """Only the backbone is built from vLLM's layers, so only it is sharded and quantised."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = QwenTts.at(vllm_config.model_config.model)
        sizes = self.family.talker
        self.backbone = Qwen3Model(vllm_config=vllm_config, prefix="backbone")
        del self.backbone.embed_tokens
        self.text_table = nn.Embedding.from_pretrained(torch.empty(sizes.text_vocab_size, sizes.text_hidden_size))
        self.text_in = Linear(sizes.text_hidden_size, sizes.text_hidden_size)
        self.text_out = Linear(sizes.text_hidden_size, sizes.hidden_size)
        self.predictor = Predictor(sizes)
        self.encoder = ClipEncoder(self.family) if self.family.clones else None

    @staticmethod
    def get_model_state_cls() -> type[QwenTtsState]:
        return QwenTtsState

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Embeds tokens of text."""
        return self.text_out(silu(self.text_in(self.text_table(input_ids))))

    def embed_rows(self, rows: Tensor) -> Tensor:
        """Embeds rows of a script."""
        return self.embed_input_ids(rows[:, 0]) + self.predictor.embed(rows[:, 1:])

    def encode_clip(self, samples: Tensor) -> dict[str, Tensor]:
        assert self.encoder is not None
        return self.encoder(samples)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor, intermediate_tensors: Any = None
    ) -> Tensor:
        return self.backbone(None, positions, None, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Those of the first code, which vLLM's warm-up asks for."""
        return self.predictor.first_head(hidden_states)

    def weight_table(self) -> WeightTable:
        slots = {
            **module_slots("talker.model.text_embedding.", self.text_table),
            **self.text_in.slots(["talker.text_projection.linear_fc1"]),
            **self.text_out.slots(["talker.text_projection.linear_fc2"]),
            **qwen_slots("talker.model", self.backbone),
            **self.predictor.slots(),
            **(self.encoder.slots() if self.encoder else {}),
        }
        return WeightTable(slots, foreign=self.family.unread_by_talker)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Reads the checkpoint itself, since `weights` lacks those of the codec's folder."""
        self.weight_table().load(self.family.checkpoint)
