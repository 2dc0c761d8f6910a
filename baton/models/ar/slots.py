"""Slots for vLLM's parallel layers, whose own loaders shard and quantise what they are given."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from baton.models.checkpoint import Shape
from baton.models.nn.linear import QuantisedTable
from baton.models.weights import Slot, module_slots


def linear_slots(name: str, layer: LinearBase) -> dict[str, Slot]:
    return _shard_slots(name, layer, layer.output_size)


def qkv_slots(names: Sequence[str], layer: QKVParallelLinear) -> dict[str, Slot]:
    heads = (layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads)
    slots: dict[str, Slot] = {}
    for name, count, shard in zip(names, heads, "qkv", strict=True):
        slots |= _shard_slots(name, layer, count * layer.head_size, shard)
    return slots


def merged_slots(names: Sequence[str], layer: MergedColumnParallelLinear) -> dict[str, Slot]:
    slots: dict[str, Slot] = {}
    for shard, (name, rows) in enumerate(zip(names, layer.output_sizes, strict=True)):
        slots |= _shard_slots(name, layer, rows, shard)
    return slots


def mlp_slots(layer: str, mlp: Any) -> dict[str, Slot]:
    """The slots of a gated MLP of vLLM's, in the layer of this name."""
    gate_up = merged_slots([f"{layer}.mlp.{part}_proj" for part in ("gate", "up")], mlp.gate_up_proj)
    return gate_up | linear_slots(f"{layer}.mlp.down_proj", mlp.down_proj)


def qwen_slots(prefix: str, model: Any) -> dict[str, Slot]:
    """The slots of the layers and the final norm of vLLM's `Qwen3Model`."""
    slots = module_slots(f"{prefix}.norm.", model.norm)
    for index, layer in enumerate(model.layers):
        name = f"{prefix}.layers.{index}"
        slots |= qkv_slots([f"{name}.self_attn.{part}_proj" for part in "qkv"], layer.self_attn.qkv_proj)
        slots |= linear_slots(f"{name}.self_attn.o_proj", layer.self_attn.o_proj) | mlp_slots(name, layer.mlp)
        for part, module in layer.named_modules():
            slots |= module_slots(f"{name}.{part}.", module) if part.endswith("norm") else {}
    return slots


def embedding_slots(name: str, layer: VocabParallelEmbedding | QuantisedTable) -> dict[str, Slot]:
    if isinstance(layer, QuantisedTable):
        return layer.slots(name)
    return {f"{name}.weight": _slot(layer, "weight", (layer.org_vocab_size, layer.embedding_dim))}


def _shard_slots(name: str, layer: LinearBase, rows: int, *shard: Any) -> dict[str, Slot]:
    slots = {f"{name}.weight": _slot(layer, "weight", (rows, layer.input_size), *shard)}
    if layer.bias is not None:
        slots[f"{name}.bias"] = _slot(layer, "bias", (rows,), *shard)
    return slots


def _slot(layer: nn.Module, kind: str, shape: Shape, *shard: Any) -> Slot:
    def fill(tensor: Tensor) -> None:
        parameter = getattr(layer, kind)  # looked up late, since vLLM's own quantisation replaces it
        parameter.weight_loader(parameter, tensor, *shard)

    scales = [layer.get_parameter("scales")] if kind == "weight" and hasattr(layer, "scales") else []
    return Slot(shape, fill, writes_to=(getattr(layer, kind), *scales))
