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

from baton.kernels.quantisation import INT8, fill_quantised, multiplies_in, quantised_linear
from baton.models.nn.linear import Matrix
from baton.models.weights import Slot


class Experts(nn.Module):
    """Sends each token through one of two MLPs.

    On a CPU and in a GPU's fused kernel, an expert that no token of the step uses is not read.
    """

    def __init__(self, width: int, inner: int, stored: torch.dtype | None) -> None:
        super().__init__()
        self.width, self.inner = width, inner
        shard_width = inner // get_tensor_model_parallel_world_size()
        self.gate_up = _PairedProjection(2, 2 * shard_width, width, stored=stored)
        self.down = _PairedProjection(2, width, shard_width, stored=stored)

    def forward(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """Runs [tokens, width] through the MLPs. `experts` is int32 [tokens, 1]: 1 for a generation token, else 0."""
        route = self._route_on_host if hidden.is_cpu else self._route_on_device
        return tensor_model_parallel_all_reduce(route(hidden, experts))

    def _route_on_device(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """Routes on a GPU. No branch or shape depends on the tokens, so a CUDA graph replays any mix of them."""
        stored = None if self.down.scales is None else self.down.weight.dtype
        if stored and not multiplies_in(stored, hidden.device):
            return torch.where(experts == 1, self._mlp(hidden, 1), self._mlp(hidden, 0))
        # These are slow to import, and only for a GPU.
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config, int8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        quantisation = None
        if stored:
            make_config = int8_w8a8_moe_quant_config if stored == INT8 else fp8_w8a8_moe_quant_config
            by_row = {"a1_scale": None, "a2_scale": None, "per_act_token_quant": True, "per_out_ch_quant": True}
            quantisation = make_config(self.gate_up.scales, self.down.scales, **by_row)
        shares = torch.ones_like(experts, dtype=torch.float32)
        return fused_experts(hidden, self.gate_up.weight, self.down.weight, shares, experts, quant_config=quantisation)

    def _route_on_host(self, hidden: Tensor, experts: Tensor) -> Tensor:
        """Routes on a CPU, where reading `experts` waits for no device."""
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
        slots = {}
        shard_width = self.down.weight.shape[2]
        for expert, name in enumerate((f"{layer}.mlp", f"{layer}.gen_mlp")):
            for part, rows in (("gate", slice(shard_width)), ("up", slice(shard_width, None))):
                fill = partial(self.gate_up.fill, (expert, rows), 0)
                slots[f"{name}.{part}_proj.weight"] = Slot((self.inner, self.width), fill)
            slots[f"{name}.down_proj.weight"] = Slot((self.width, self.inner), partial(self.down.fill, (expert,), 1))
        return slots


class _PairedProjection(Matrix):
    """This worker's part of one projection of both experts: [2, rows, columns]."""

    def forward(self, hidden: Tensor, expert: int) -> Tensor:
        weight = self.weight[expert]
        return linear(hidden, weight) if self.scales is None else quantised_linear(hidden, weight, self.scales[expert])

    def fill(self, place: tuple[int | slice, ...], axis: int, whole: Tensor) -> None:
        """Stores at `place` this worker's shard of a checkpoint's tensor, which is split along `axis`."""
        shard = whole.chunk(get_tensor_model_parallel_world_size(), axis)[get_tensor_model_parallel_rank()]
        if self.scales is None:
            self.weight[place] = shard
        else:
            fill_quantised(self.weight[place], self.scales[place], shard)
