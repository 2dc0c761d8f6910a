"""Qwen2.5-VL's decoder, from vLLM's layers, with the generation vocabulary and expert."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3MLP

from baton.models.ar.hidden_states import HiddenStateCache
from baton.models.ar.quantisation import embedding_table, stored_type
from baton.models.ar.slots import embedding_slots, linear_slots, mlp_slots, qkv_slots
from baton.models.mammoth.ar.experts import Experts
from baton.models.mammoth.sizes import LanguageSizes
from baton.models.weights import Slot

PREFIX = "llm_model.model.language_model"


class Layer(nn.Module):
    """A layer of the decoder. In an expert layer, generation tokens have an MLP of their own."""

    def __init__(self, sizes: LanguageSizes, index: int, config: VllmConfig) -> None:
        super().__init__()
        self.name = f"{PREFIX}.layers.{index}"  # in the checkpoint
        prefix = f"decoder.layers.{index}"  # in vLLM
        self.attention_norm, self.mlp_norm = RMSNorm(sizes.width, sizes.eps), RMSNorm(sizes.width, sizes.eps)
        self.attention = Qwen3Attention(  # with these two options, it is Qwen2's
            sizes.width,
            sizes.heads,
            sizes.kv_heads,
            config.model_config.hf_config.rope_parameters,
            sizes.positions,
            qkv_bias=True,
            qk_norm=False,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            prefix=f"{prefix}.attention",
            mrope_positions_factor=1,
        )
        self.mlp = (
            Experts(sizes.width, sizes.mlp_width, stored_type(config))
            if index in sizes.expert_layers
            else Qwen3MLP(sizes.width, sizes.mlp_width, "silu", config.quant_config, prefix=f"{prefix}.mlp")
        )

    def forward(self, positions: Tensor, hidden: Tensor, residual: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        hidden, residual = self.attention_norm(hidden, residual)
        hidden, residual = self.mlp_norm(self.attention(positions, hidden), residual)
        if isinstance(self.mlp, Experts):
            return self.mlp(hidden, experts), residual
        return self.mlp(hidden), residual

    def slots(self) -> dict[str, Slot]:
        slots = {
            f"{self.name}.input_layernorm.weight": Slot.of(self.attention_norm.weight),
            **qkv_slots([f"{self.name}.self_attn.{part}_proj" for part in "qkv"], self.attention.qkv_proj),
            **linear_slots(f"{self.name}.self_attn.o_proj", self.attention.o_proj),
            f"{self.name}.post_attention_layernorm.weight": Slot.of(self.mlp_norm.weight),
        }
        if isinstance(self.mlp, Experts):
            return slots | self.mlp.slots(self.name)
        return slots | mlp_slots(self.name, self.mlp)


class Decoder(nn.Module):
    """The language model without its heads. It leaves each token's final hidden state in the cache, for the painter."""

    def __init__(self, sizes: LanguageSizes, config: VllmConfig) -> None:
        super().__init__()
        self.first_generated = sizes.text_vocabulary
        self.embed_tokens = embedding_table(sizes.text_vocabulary, sizes.width, config)
        self.gen_embed_tokens = embedding_table(sizes.gen_vocabulary, sizes.width, config)
        self._layers = [Layer(sizes, index, config) for index in range(sizes.layers)]
        self.layers = nn.ModuleList(self._layers)
        self.norm = RMSNorm(sizes.width, sizes.eps)
        attention = self._layers[0].attention.attn
        self.hidden_state_cache = HiddenStateCache(sizes.row_shape, attention, sizes.layers, config)

    def embed_input_ids(self, ids: Tensor) -> Tensor:
        """Embeds text tokens from one table and generation tokens from the other."""
        first = self.first_generated
        text = self.embed_tokens(ids.clamp(max=first - 1))
        generated = self.gen_embed_tokens((ids - first).clamp(min=0))
        return torch.where((ids >= first)[:, None], generated, text)

    def forward(self, ids: Tensor, embedded: Tensor, positions: Tensor) -> Tensor:
        experts = (ids >= self.first_generated).int()[:, None]
        hidden, residual = embedded.clone(), torch.zeros_like(embedded)  # on a GPU, a norm writes into both
        for layer in self.layers:
            hidden, residual = layer(positions, hidden, residual, experts)
        hidden, _ = self.norm(hidden, residual)
        self.hidden_state_cache(hidden)
        return hidden

    def slots(self) -> dict[str, Slot]:
        slots = embedding_slots(f"{PREFIX}.embed_tokens", self.embed_tokens)
        slots |= embedding_slots(f"{PREFIX}.gen_embed_tokens", self.gen_embed_tokens)
        for layer in self._layers:
            slots |= layer.slots()
        return slots | {f"{PREFIX}.norm.weight": Slot.of(self.norm.weight)}
