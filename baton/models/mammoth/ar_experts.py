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

from baton.models.fp8 import FP8, fill_fp8, fp8_linear, multiplies_fp8
from baton.models.weights import Slot


class Experts(nn.Module):
    """Either way, an expert that no token of the step uses is not read."""

    def __init__(self, width: int, inner: int, in_fp8: bool) -> None:
        super().__init__()
        self.width, self.inner = width, inner
        own = inner // get_tensor_model_parallel_world_size()
        self.gate_up, self.down = _Pair(2 * own, width, in_fp8), _Pair(width, own, in_fp8)

    def forward(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """`experts` is int32 [tokens, 1]: 1 for a generation token, else 0."""
        route = self._route_on_host if hidden.is_cpu else self._route_on_device
        return tensor_model_parallel_all_reduce(route(hidden, experts))

    def _route_on_device(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """No branch and no shape depends on the tokens, so a CUDA graph replays this for any mix of them."""
        if self.down.scales is not None and not multiplies_fp8(hidden.device):
            return torch.where(experts == 1, self._mlp(hidden, 1), self._mlp(hidden, 0))
        # These are slow to import, and only for a GPU.
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        scales, by_row = (
            (self.gate_up.scales, self.down.scales),
            {"per_act_token_quant": True, "per_out_ch_quant": True},
        )
        quantisation = None if self.down.scales is None else fp8_w8a8_moe_quant_config(*scales, **by_row)
        shares = torch.ones_like(experts, dtype=torch.float32)
        return fused_experts(hidden, self.gate_up.weight, self.down.weight, shares, experts, quant_config=quantisation)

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
        gate, up = self.gate_up(hidden, expert).chunk(2, -1)
        return self.down(silu(gate) * up, expert)

    def slots(self, layer: str) -> dict[str, Slot]:
        slots, own = {}, self.down.weight.shape[2]
        for expert, name in enumerate((f"{layer}.mlp", f"{layer}.gen_mlp")):
            for part, rows in (("gate", slice(own)), ("up", slice(own, None))):
                fill = partial(self.gate_up.fill, (expert, rows), 0)
                slots[f"{name}.{part}_proj.weight"] = Slot((self.inner, self.width), fill)
            slots[f"{name}.down_proj.weight"] = Slot((self.width, self.inner), partial(self.down.fill, (expert,), 1))
        return slots


class _Pair(nn.Module):
    """This worker's part of one projection of both experts."""

    def __init__(self, rows: int, columns: int, in_fp8: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, rows, columns, dtype=FP8 if in_fp8 else None), requires_grad=False)
        self.scales: Tensor | None
        self.register_buffer("scales", torch.empty(2, rows, 1, dtype=torch.float32) if in_fp8 else None)

    def forward(self, hidden: Tensor, expert: int) -> Tensor:
        weight = self.weight[expert]
        return linear(hidden, weight) if self.scales is None else fp8_linear(hidden, weight, self.scales[expert])

    def fill(self, place: tuple[int | slice, ...], axis: int, whole: Tensor) -> None:
        own = whole.chunk(get_tensor_model_parallel_world_size(), axis)[get_tensor_model_parallel_rank()]
        if self.scales is None:
            self.weight[place] = own
        else:
            fill_fp8(self.weight[place], self.scales[place], own)
