"""The two MLPs of an expert layer: one for text and input images, one for generation tokens."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)

from baton.models.weights import Slot


class Experts(nn.Module):
    """Either way, an expert that no token of the step uses is not read."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.width, self.inner = width, inner
        own = inner // get_tensor_model_parallel_world_size()
        self.gate_up = nn.Parameter(torch.empty(2, 2 * own, width))
        self.down = nn.Parameter(torch.empty(2, width, own))

    def forward(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """`experts` is int32 [tokens, 1]: 1 for a generation token, else 0."""
        route = self._route_on_host if hidden.is_cpu else self._route_on_device
        return tensor_model_parallel_all_reduce(route(hidden, experts))

    def _route_on_device(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """No branch and no shape depends on the tokens, so a CUDA graph replays this for any mix of them."""
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts  # slow to import, and only for a GPU

        return fused_experts(hidden, self.gate_up, self.down, torch.ones_like(experts, dtype=torch.float32), experts)

    def _route_on_host(self, hidden: Tensor, experts: Tensor) -> Tensor:
        used = set(experts[:, 0].tolist())
        if len(used) == 1:
            return self._mlp(hidden, used.pop())
        output = torch.empty_like(hidden)
        for expert in used:
            rows = experts[:, 0] == expert
            output[rows] = self._mlp(hidden[rows], expert)
        return output

    def _mlp(self, hidden: Tensor, expert: int) -> Tensor:
        gate, up = linear(hidden, self.gate_up[expert]).chunk(2, -1)
        return linear(silu(gate) * up, self.down[expert])

    def slots(self, layer: str) -> dict[str, Slot]:
        slots = {}
        for expert, name in enumerate((f"{layer}.mlp", f"{layer}.gen_mlp")):
            for part, target in zip(("gate", "up"), self.gate_up.detach()[expert].chunk(2), strict=True):
                slots[f"{name}.{part}_proj.weight"] = Slot((self.inner, self.width), partial(_fill_own_part, target, 0))
            slots[f"{name}.down_proj.weight"] = Slot(
                (self.width, self.inner), partial(_fill_own_part, self.down.detach()[expert], 1)
            )
        return slots


def _fill_own_part(target: Tensor, axis: int, whole: Tensor) -> None:
    target.copy_(whole.split(target.shape[axis], axis)[get_tensor_model_parallel_rank()])
