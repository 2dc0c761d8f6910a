"""A layer of the predictor or of the codec, without its attention, which each does in its own way."""

import torch
from torch import Tensor, nn

from baton.models.nn.layers import GatedMlp, RmsNorm
from baton.models.nn.linear import Linear
from baton.models.qwen_tts.sizes import Stack
from baton.models.weights import Slot, module_slots


def rope_turns(positions: Tensor, sizes: Stack) -> tuple[Tensor, Tensor]:
    """The factors [..., head_size] of a head and of its swapped halves, at these positions."""
    exponents = torch.arange(0, sizes.head_dim, 2, dtype=torch.float32, device=positions.device) / sizes.head_dim
    angles = positions[..., None] / sizes.rope_theta**exponents
    return torch.cat([angles.cos()] * 2, -1), torch.cat([-angles.sin(), angles.sin()], -1)


def rotate(heads: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    return torch.addcmul(heads * turns[0], heads.roll(heads.shape[-1] // 2, -1), turns[1])


class Layer(nn.Module):
    def __init__(self, sizes: Stack) -> None:
        super().__init__()
        width, self.head_size = sizes.hidden_size, sizes.head_dim
        self.head_counts = [sizes.num_attention_heads, sizes.num_key_value_heads, sizes.num_key_value_heads]
        self.input_layernorm, self.post_attention_layernorm = (RmsNorm(width, sizes.rms_norm_eps) for _ in range(2))
        self.qkv = Linear(width, sum(self.head_counts) * self.head_size, bias=False)
        self.out = Linear(sizes.num_attention_heads * self.head_size, width, bias=False)
        self.mlp = GatedMlp(width, sizes.intermediate_size)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Projects [batch, steps, width] to queries, keys and values, each [batch, steps, heads, head_size]."""
        return self.qkv(self.input_layernorm(hidden)).unflatten(2, (-1, self.head_size)).split(self.head_counts, 2)

    def slots(self, name: str) -> dict[str, Slot]:
        rows = [count * self.head_size for count in self.head_counts]
        return {
            **module_slots(f"{name}.input_layernorm.", self.input_layernorm),
            **self.qkv.slots([f"{name}.self_attn.{part}_proj" for part in "qkv"], rows),
            **self.out.slots([f"{name}.self_attn.o_proj"]),
            **module_slots(f"{name}.post_attention_layernorm.", self.post_attention_layernorm),
            **self.mlp.slots([f"{name}.mlp.{part}_proj" for part in ("gate", "up")], f"{name}.mlp.down_proj"),
        }
