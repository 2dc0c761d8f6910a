"""vLLM's gated delta net as an out-of-tree layer in plain torch. Importing this file registers it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from baton.vllm_cpu import delta_rule
from baton.vllm_private import project_output


@QwenGatedDeltaNetAttention.register_oot
class TorchDeltaNet(QwenGatedDeltaNetAttention):
    def forward_cpu(self, hidden: Tensor) -> Tensor:
        mixed, gate, strengths, rates = self._project(hidden)
        outputs = torch.zeros_like(gate)
        if batches := get_forward_context().attn_metadata:  # a dummy run has none
            decays = -self.A_log.float().exp() * softplus(rates.float() + self.dt_bias)
            self._mix(batches[self.prefix], mixed, decays, strengths.float().sigmoid(), outputs)
        return project_output(self, outputs, gate)

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Projects to joined queries, keys and values; a gate [tokens, heads, size]; each head's strength and rate."""
        wide, narrow = self.in_proj_qkvz(hidden)[0], self.in_proj_ba(hidden)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, strengths, rates = self.fix_query_key_value_ordering(wide, narrow)
            return torch.cat([part.flatten(1) for part in parts], 1), gate, strengths, rates
        mixed, gate = wide.tensor_split([self.conv_dim // self.tp_size], 1)
        return mixed, gate.unflatten(1, (-1, self.head_v_dim)), *self.split_ba(narrow)

    def _mix(self, batch: Any, mixed: Tensor, decays: Tensor, strengths: Tensor, outputs: Tensor) -> None:
        """Fills `outputs` by the delta rule, and updates the cache. Decoding requests come first, and go together."""
        pasts = self.kv_cache[0].mT if is_conv_state_dim_first() else self.kv_cache[0]
        states = self.kv_cache[1]
        slots, starts = batch.non_spec_state_indices_tensor.long(), batch.non_spec_query_start_loc.tolist()
        if count := batch.num_decodes:
            own = slots[:count]
            heads, pasts[own] = self._convolve(pasts[own], mixed[:count, None])
            state = states[own].float()
            outputs[:count] = delta_rule.step(*heads, decays[:count], strengths[:count], state)
            states[own] = state.to(states.dtype)
        for request in range(count, count + batch.num_prefills):
            slot, rows = int(slots[request]), slice(starts[request], starts[request + 1])
            if not batch.has_initial_state[request]:
                pasts[slot], states[slot] = 0, 0
            heads, pasts[slot, None] = self._convolve(pasts[slot, None], mixed[None, rows])
            state = states[slot].to(torch.float32, copy=True)
            outputs[rows] = delta_rule.scan(*heads, decays[rows], strengths[rows], state)
            states[slot] = state

    def _convolve(self, past: Tensor, mixed: Tensor) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        """Convolves two [requests, tokens, channels] into queries, keys and values by head, and the next `past`."""
        tokens, seen = mixed.shape[1], torch.cat([past, mixed.to(past.dtype)], 1)
        taps = self.conv1d.weight[:, 0].T.float()
        total = seen[:, :tokens] * taps[0]
        for offset in range(1, len(taps)):
            total.addcmul_(seen[:, offset : offset + tokens], taps[offset])
        paired, values = silu(total).flatten(0, 1).tensor_split([2 * self.key_dim // self.tp_size], 1)
        paired, values = paired.unflatten(1, (2, -1, self.head_k_dim)), values.unflatten(1, (-1, self.head_v_dim))
        paired = paired * (paired.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        queries, keys = paired.repeat_interleave(self.num_v_heads // self.num_k_heads, 2).unbind(1)
        return (queries * self.head_k_dim**-0.5, keys, values), seen[:, tokens:]
