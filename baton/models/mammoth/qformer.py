"""The Q-Former, which condenses a grid's hidden states into a fixed number of rows."""

import torch
from torch import Tensor, nn

from baton.kernels.attention import attend
from baton.models.mammoth.sizes import QFormerSizes
from baton.models.nn.layers import GatedMlp, RmsNorm
from baton.models.nn.linear import Linear
from baton.models.weights import Slot, module_slots

PREFIX = "gen_image_condition_refiner"
EPS = 1e-5


def ffn_slots(name: str, mlp: GatedMlp) -> dict[str, Slot]:
    """The slots of a gated MLP, under the names that both the Q-Former and the DiT have for it."""
    return mlp.slots([f"{name}.linear_1", f"{name}.linear_3"], f"{name}.linear_2")


class Attention(nn.Module):
    """Attention from `rows` to `memory`, with the stacked weights of torch's `MultiheadAttention`."""

    def __init__(self, sizes: QFormerSizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.qkv = Linear(sizes.width, 3 * sizes.width)
        self.out = Linear(sizes.width, sizes.width)

    def forward(self, rows: Tensor, memory: Tensor) -> Tensor:
        queries, keys, values = self.qkv(torch.cat([rows, memory])).unflatten(1, (3, self.heads, -1)).unbind(1)
        return self.out(attend(queries[: len(rows)], keys[len(rows) :], values[len(rows) :]))

    def slots(self, name: str) -> dict[str, Slot]:
        # The checkpoint has `in_proj_weight` and `in_proj_bias`, with no dot.
        stacked = {f"{name}.in_proj_{key.removeprefix('.')}": slot for key, slot in self.qkv.slots([""]).items()}
        return stacked | self.out.slots([f"{name}.out_proj"])


class QFormerLayer(nn.Module):
    def __init__(self, sizes: QFormerSizes) -> None:
        super().__init__()
        self.ln_q1, self.ln_q2, self.ln_ffn = (RmsNorm(sizes.width, EPS) for _ in range(3))
        self.self_attn, self.cross_attn = (Attention(sizes) for _ in range(2))
        self.ffn = GatedMlp(sizes.width, sizes.mlp_width)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        normed = self.ln_q1(queries)
        queries = queries + self.self_attn(normed, normed)
        queries = queries + self.cross_attn(self.ln_q2(queries), memory)
        return queries + self.ffn(self.ln_ffn(queries))


class QFormer(nn.Module):
    """Learned queries that attend to the grid: [rows, width] in, [queries, width] out."""

    def __init__(self, sizes: QFormerSizes) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(1, sizes.queries, sizes.width))
        self.input_proj = nn.Sequential(RmsNorm(sizes.width, EPS), nn.Linear(sizes.width, sizes.width))
        self.layers = nn.ModuleList(QFormerLayer(sizes) for _ in range(sizes.layers))

    def forward(self, rows: Tensor) -> Tensor:
        queries, memory = self.query[0], self.input_proj(rows)
        for layer in self.layers:
            queries = layer(queries, memory)
        return queries

    def slots(self) -> dict[str, Slot]:
        slots = {
            name: slot
            for name, slot in module_slots(f"{PREFIX}.", self).items()
            if ".ffn." not in name and "_attn." not in name
        }
        for name, module in self.named_modules(prefix=PREFIX):
            if isinstance(module, GatedMlp):
                slots |= ffn_slots(name, module)
            elif isinstance(module, Attention):
                slots |= module.slots(name)
        return slots
