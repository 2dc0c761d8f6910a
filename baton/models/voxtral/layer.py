"""The weights that a layer of the solver and a layer of the codec have in common."""

from torch import Tensor, nn

from baton.models.nn.layers import GatedMlp, RmsNorm
from baton.models.nn.linear import Linear
from baton.models.voxtral.sizes import StackSizes
from baton.models.weights import Slot, module_slots


class Layer(nn.Module):
    def __init__(self, sizes: StackSizes) -> None:
        super().__init__()
        self.head_size = sizes.head_size
        self.widths = [heads * sizes.head_size for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        self.attention_norm = RmsNorm(sizes.width, sizes.eps)
        self.qkv = Linear(sizes.width, sum(self.widths), bias=False)
        self.out = Linear(self.widths[0], sizes.width, bias=False)
        self.mlp_norm = RmsNorm(sizes.width, sizes.eps)
        self.gated = GatedMlp(sizes.width, sizes.mlp_width)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Projects [batch, steps, width] to queries, keys and values, not yet split into heads."""
        return self.qkv(self.attention_norm(hidden)).split(self.widths, -1)

    def heads(self, joined: Tensor) -> Tensor:
        """Splits [batch, steps, heads x head_size] into [batch, heads, steps, head_size]."""
        return joined.unflatten(2, (-1, self.head_size)).transpose(1, 2)

    def mlp(self, hidden: Tensor) -> Tensor:
        return self.gated(self.mlp_norm(hidden))

    def slots(self, prefix: str) -> dict[str, Slot]:
        gate_up = [f"{prefix}.feed_forward.{name}" for name in ("w1", "w3")]
        return {
            **module_slots(f"{prefix}.attention_norm.", self.attention_norm),
            **self.qkv.slots([f"{prefix}.attention.w{part}" for part in "qkv"], self.widths),
            **self.out.slots([f"{prefix}.attention.wo"]),
            **module_slots(f"{prefix}.ffn_norm.", self.mlp_norm),
            **self.gated.slots(gate_up, f"{prefix}.feed_forward.w2"),
        }
