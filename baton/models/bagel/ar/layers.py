"""The transformer as the `ar` stage runs it, built from vLLM's parallel layers.

Each layer has two experts: `und`, for understanding, takes text, markers and ViT tokens; `gen`, for generation, takes
latent tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from baton.models.ar.quantisation import embedding_table
from baton.models.ar.slots import embedding_slots, linear_slots, merged_slots, qkv_slots
from baton.models.bagel.names import MODEL, ExpertNames
from baton.models.bagel.sizes import TransformerSizes
from baton.models.weights import Slot


@dataclass(frozen=True)
class Routing:
    """Which of a step's rows use which expert. A step without latent tokens has no routing."""

    und: Tensor
    gen: Tensor
    inverse: Tensor  # the und rows followed by the gen rows, indexed by this, are in the step's order again

    def merge(self, und: Tensor, gen: Tensor) -> Tensor:
        """Joins the rows of the two experts in the step's order."""
        return torch.cat([und, gen]).index_select(0, self.inverse)


Stream = tuple[Tensor, Tensor]
"""A layer's output and the residual, not yet added: the next norm does both in one kernel."""


class Expert(nn.Module):
    """One expert's weights in one layer: all that comes before and after the attention, which the experts share."""

    def __init__(self, sizes: TransformerSizes, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        width = sizes.width
        options = {"quant_config": config.quant_config, "return_bias": False}
        self.attention_norm = RMSNorm(width, sizes.eps)
        self.qkv = QKVParallelLinear(
            width, sizes.head_size, sizes.heads, sizes.kv_heads, bias=True, prefix=f"{prefix}.qkv", **options
        )
        self.q_norm = RMSNorm(sizes.head_size, sizes.eps)
        self.k_norm = RMSNorm(sizes.head_size, sizes.eps)
        self.out = RowParallelLinear(width, width, bias=False, prefix=f"{prefix}.out", **options)
        self.mlp_norm = RMSNorm(width, sizes.eps)
        self.gate_up = MergedColumnParallelLinear(
            width, [sizes.mlp_width] * 2, bias=False, prefix=f"{prefix}.gate_up", **options
        )
        self.activation = SiluAndMul()
        self.down = RowParallelLinear(sizes.mlp_width, width, bias=False, prefix=f"{prefix}.down", **options)

    def project(self, stream: Stream) -> tuple[list[Tensor], Tensor]:
        """Returns queries, keys and values before rope, each [tokens, heads x head_size], and the residual."""
        hidden, residual = self.attention_norm(*stream)
        heads = self.qkv(hidden).unflatten(1, (-1, self.qkv.head_size))
        queries, keys, values = heads.split([self.qkv.num_heads, self.qkv.num_kv_heads, self.qkv.num_kv_heads], 1)
        return [part.flatten(1) for part in (self.q_norm(queries), self.k_norm(keys), values)], residual

    def finish(self, attended: Tensor, residual: Tensor) -> Stream:
        """Runs the output projection and the MLP on the result of attention."""
        hidden, residual = self.mlp_norm(self.out(attended), residual)
        return self.down(self.activation(self.gate_up(hidden))), residual

    def slots(self, names: ExpertNames) -> dict[str, Slot]:
        return {
            names.attention_norm: Slot.of(self.attention_norm.weight),
            **qkv_slots(names.qkv, self.qkv),
            names.q_norm: Slot.of(self.q_norm.weight),
            names.k_norm: Slot.of(self.k_norm.weight),
            **linear_slots(names.out, self.out),
            names.mlp_norm: Slot.of(self.mlp_norm.weight),
            **merged_slots(names.gate_up, self.gate_up),
            **linear_slots(names.down, self.down),
        }


class Layer(nn.Module):
    """A layer of the transformer. Without `editing` it sees no latent tokens, and so has no `gen` expert."""

    def __init__(self, sizes: TransformerSizes, config: VllmConfig, prefix: str, editing: bool) -> None:
        super().__init__()
        self.und = Expert(sizes, config, f"{prefix}.und")
        self.gen = Expert(sizes, config, f"{prefix}.gen") if editing else None
        self.rope = get_rope(sizes.head_size, sizes.positions, rope_parameters={"rope_theta": sizes.rope_theta})
        self.attention = Attention(
            self.und.qkv.num_heads,
            sizes.head_size,
            sizes.head_size**-0.5,
            num_kv_heads=self.und.qkv.num_kv_heads,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            prefix=f"{prefix}.attention",
        )

    def forward(self, positions: Tensor, stream: Stream) -> Stream:
        qkv, residual = self.und.project(stream)
        return self.und.finish(self._attend(positions, *qkv), residual)

    def forward_routed(self, positions: Tensor, und: Stream, gen: Stream, routing: Routing) -> tuple[Stream, Stream]:
        """Runs a step that has latent tokens. The two experts' rows meet only in attention."""
        assert self.gen is not None
        und_qkv, und_residual = self.und.project(und)
        gen_qkv, gen_residual = self.gen.project(gen)
        attended = self._attend(positions, *map(routing.merge, und_qkv, gen_qkv))
        und = self.und.finish(attended[routing.und], und_residual)
        gen = self.gen.finish(attended[routing.gen], gen_residual)
        return und, gen

    def fill_cache(self, positions: Tensor, und: Stream, gen: Stream | None, routing: Routing | None) -> None:
        """Caches the keys and values of a step, and does nothing more."""
        qkv = self.und.project(und)[0]
        if self.gen and gen and routing:
            qkv = list(map(routing.merge, qkv, self.gen.project(gen)[0]))
        queries, keys, values = qkv
        keys = self.rope(positions, queries, keys)[1]
        keys, values = (part.unflatten(1, (-1, self.attention.head_size)) for part in (keys, values))
        unified_kv_cache_update(keys, values, self.attention.layer_name)

    def _attend(self, positions: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.attention(*self.rope(positions, queries, keys), values)


class Transformer(nn.Module):
    def __init__(self, sizes: TransformerSizes, config: VllmConfig, prefix: str, editing: bool) -> None:
        super().__init__()
        self.embed_tokens = embedding_table(sizes.vocabulary, sizes.width, config)
        self.layers = nn.ModuleList(
            Layer(sizes, config, f"{prefix}.layers.{index}", editing) for index in range(sizes.layers)
        )
        self.norm = RMSNorm(sizes.width, sizes.eps)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids)

    def forward(self, embedded: Tensor, positions: Tensor, routing: Routing | None, only_cache: bool) -> Tensor:
        """The final hidden states. With `only_cache` they are zeros, and the last layer skips attention and MLP."""
        *layers, last = [layer for layer in self.layers if isinstance(layer, Layer)]
        # A back end that caches inside its attention cannot do the one without the other.
        only_cache = only_cache and not last.attention.attn_backend.forward_includes_kv_cache_update
        if not only_cache:
            layers.append(last)
        if routing is None:
            und, gen = _first_stream(embedded.clone()), None
            for layer in layers:
                und = layer(positions, und)
        else:
            und, gen = _first_stream(embedded[routing.und]), _first_stream(embedded[routing.gen])
            for layer in layers:
                und, gen = layer.forward_routed(positions, und, gen, routing)
        if only_cache:
            last.fill_cache(positions, und, gen, routing)
            return torch.zeros_like(embedded)
        # A prompt never ends on a latent token, so nothing is sampled from those rows.
        return routing.merge(self.norm(*und)[0], gen[0]) if routing and gen else self.norm(*und)[0]

    def slots(self) -> dict[str, Slot]:
        slots = embedding_slots(f"{MODEL}.embed_tokens", self.embed_tokens)
        for index, layer in enumerate(layer for layer in self.layers if isinstance(layer, Layer)):
            slots |= layer.und.slots(ExpertNames.of(index, generates=False))
            if layer.gen:
                slots |= layer.gen.slots(ExpertNames.of(index, generates=True))
        return slots | {f"{MODEL}.norm.weight": Slot.of(self.norm.weight)}


def _first_stream(embedded: Tensor) -> Stream:
    """The first layer's input, with a residual of zeros. On a GPU, the first norm writes into both tensors."""
    return embedded, torch.zeros_like(embedded)
