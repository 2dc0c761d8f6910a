"""Voxtral's class for vLLM: vLLM's own Llama as the backbone, with the solver in the place of a sampler."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.llama import LlamaModel

from baton.errors import StartError
from baton.models.ar.inputs import ItemInfo, takes_items
from baton.models.ar.slots import embedding_slots, linear_slots, merged_slots, qkv_slots
from baton.models.prompt import Item
from baton.models.voxtral.ar.state import VoxtralState
from baton.models.voxtral.encoder import ClipEncoder
from baton.models.voxtral.family import ACOUSTIC_ONLY, CLIP, CODES, VOICE, Voxtral, can_clone, clip_item, voice_file
from baton.models.voxtral.sizes import LONGEST_CLIP_SECONDS
from baton.models.voxtral.solver import Solver
from baton.models.weights import Slot, WeightTable


class VoxtralItems(ItemInfo):
    def largest_items(self) -> Mapping[str, Item]:
        family = Voxtral.at(self.ctx.model_config.model)
        items = {VOICE: max(family.voice_items.values(), key=lambda item: item.length)}
        if can_clone(family.checkpoint):
            silence = np.zeros(LONGEST_CLIP_SECONDS * family.sizes.codec.sample_rate, np.float32)
            items[CLIP] = clip_item(silence, family.sizes)
            frames = items[CLIP].length
            items[CODES] = Item.of(CODES, np.zeros((frames, 1 + family.sizes.codes.acoustic), np.int64), frames)
        return items


@takes_items(VoxtralItems)
class VoxtralForSpeech(nn.Module, SupportsMultiModal):
    """The backbone, the solver and, if the checkpoint has one, the encoder of clips.

    Only the backbone is built from vLLM's layers, so only it is sharded and quantised.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = Voxtral.at(vllm_config.model_config.model)
        self.sizes = sizes = self.family.sizes
        self.backbone = LlamaModel(vllm_config=vllm_config, prefix="backbone")
        self.logits_processor = LogitsProcessor(sizes.vocabulary)
        self.code_table = nn.Parameter(torch.empty(sizes.codes.table_rows, sizes.backbone.width))
        self.code_offsets: Tensor
        self.register_buffer("code_offsets", torch.tensor(sizes.codes.offsets), persistent=False)
        self.solver = Solver(sizes)
        self.encoder = ClipEncoder(sizes).float() if can_clone(self.family.checkpoint) else None
        self._voice_lengths = [item.length for item in self.family.voice_items.values()]
        self.voices: Tensor  # the embeddings of all built-in voices, end to end
        self.register_buffer("voices", torch.empty(sum(self._voice_lengths), sizes.backbone.width))

    @staticmethod
    def get_model_state_cls() -> type[VoxtralState]:
        return VoxtralState

    def get_language_model(self) -> LlamaModel:
        return self.backbone

    def embed_frames(self, codes: Tensor) -> Tensor:
        """Embeds codes [frames, 1 + acoustic] as [frames, width]: the sum of each frame's rows of the table."""
        return embedding(codes + self.code_offsets, self.code_table).sum(1)

    def encode_clip(self, samples: Tensor) -> dict[str, Tensor]:
        assert self.encoder is not None
        return {CODES: self.encoder(samples)}

    def embed_multimodal(
        self, voice: Sequence[Tensor] = (), clip: Sequence[Tensor] = (), codes: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Embeds built-in voices, by their index, or clips to clone. vLLM passes the items of one kind at a time."""
        cloned = [*map(self.embed_frames, [*codes, *(self.encode_clip(samples)[CODES] for samples in clip)])]
        voices = self.voices.split(self._voice_lengths)
        return [voices[int(index)] for index in voice] + cloned

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor, intermediate_tensors: Any = None
    ) -> Tensor:
        return self.backbone(None, positions, None, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Text logits, which speech has no use for, but which vLLM's warm-up asks for."""
        return self.logits_processor(self.backbone.embed_tokens, hidden_states)

    def weight_table(self) -> WeightTable:
        slots = {
            **embedding_slots("mm_audio_embeddings.tok_embeddings", self.backbone.embed_tokens),
            "mm_audio_embeddings.audio_codebook_embeddings.embeddings.weight": Slot.of(self.code_table),
            "norm.weight": Slot.of(self.backbone.norm.weight),
            **self.solver.slots(),
            **(self.encoder.slots() if self.encoder else {}),
        }
        for index, layer in enumerate(self.backbone.layers):
            slots |= _layer_slots(f"layers.{index}", layer, self.sizes.backbone.head_size)
        return WeightTable(slots, foreign=ACOUSTIC_ONLY)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.weight_table().load(self.family.checkpoint, weights)
        voices = [self._load_voice(name, item.length) for name, item in self.family.voice_items.items()]
        self.voices.copy_(torch.cat(voices))
        self.solver.prepare()
        if self.encoder:
            self.encoder.prepare()

    def _load_voice(self, name: str, length: int) -> Tensor:
        """Reads a built-in voice, [length, width]. The file is a pickle, so only tensors are allowed in it."""
        file = voice_file(name)
        shape = (length, self.sizes.backbone.width)
        try:
            voice = torch.load(self.family.checkpoint.folder / file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling raises many kinds
            raise StartError(f"{file} is missing, or is not a plain tensor ({type(error).__name__})") from None
        if not isinstance(voice, Tensor) or voice.shape != shape:
            raise StartError(f"{file} does not hold a tensor of the shape {list(shape)}")
        return voice.detach().to(self.code_table)


def _layer_slots(prefix: str, layer: Any, head_size: int) -> dict[str, Slot]:
    slots = {
        f"{prefix}.attention_norm.weight": Slot.of(layer.input_layernorm.weight),
        **qkv_slots([f"{prefix}.attention.w{part}" for part in "qkv"], layer.self_attn.qkv_proj),
        **linear_slots(f"{prefix}.attention.wo", layer.self_attn.o_proj),
        f"{prefix}.ffn_norm.weight": Slot.of(layer.post_attention_layernorm.weight),
        **merged_slots([f"{prefix}.feed_forward.{name}" for name in ("w1", "w3")], layer.mlp.gate_up_proj),
        **linear_slots(f"{prefix}.feed_forward.w2", layer.mlp.down_proj),
    }
    for name in (f"{prefix}.attention.wq.weight", f"{prefix}.attention.wk.weight"):
        slots[name] = _for_split_half_rope(slots[name], head_size)
    return slots


def _for_split_half_rope(slot: Slot, head_size: int) -> Slot:
    """A slot that reorders the rows of a query or key projection as it loads them.

    The checkpoint's rope pairs neighbouring channels; Llama's pairs the two halves of a head.
    """

    def fill(rows: Tensor) -> object:
        return slot.fill(rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2))

    return replace(slot, fill=fill)
