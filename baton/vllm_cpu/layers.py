"""vLLM's norm, rope and activation on our kernels, through its plug-in points. Importing this file registers them."""

from typing import Any, cast

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.rotary_embedding import Llama3RotaryEmbedding, RotaryEmbedding

from baton.kernels.native import operations
from baton.kernels.native.library import can_run


def _can_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    is_plain = weight is not None and (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])
    return is_plain and variance_size is None and can_run(x)


def _can_add_and_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return (x.dtype, x.shape) == (x_residual.dtype, x_residual.shape) and _can_norm(x, weight, epsilon, variance_size)


@ir.ops.rms_norm.register_impl("baton", supports_args=_can_norm)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return operations.rms_norm(x, None, cast(Tensor, weight), float(epsilon))[0]


@ir.ops.fused_add_rms_norm.register_impl("baton", supports_args=_can_add_and_norm)
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    normed, summed = operations.rms_norm(x, x_residual, cast(Tensor, weight), float(epsilon))
    return normed, cast(Tensor, summed)


def prefer_our_norms() -> None:
    """Has vLLM try our norms before its own. A worker must call this after it has set its own order."""
    for operation in (ir.ops.rms_norm, ir.ops.fused_add_rms_norm):
        operation.set_default(["baton", "native"])


@SiluAndMul.register_oot
class NativeSiluAndMul(SiluAndMul):
    @staticmethod
    def forward_native(x: Tensor) -> Tensor:
        return operations.silu_gate(x) if can_run(x) else SiluAndMul.forward_native(x)


@RotaryEmbedding.register_oot
class NativeRope(RotaryEmbedding):
    def forward_native(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        table = self.cos_sin_cache
        is_plain = self.is_neox_style and positions.stride() == (1,) and positions.dtype == torch.int64
        if key is None or not (can_run(query) and is_plain and query.dtype == key.dtype == table.dtype):
            return super().forward_native(positions, query, key)
        return tuple(operations.rotate(heads, positions, table, self.head_size) for heads in (query, key))


@Llama3RotaryEmbedding.register_oot
class NativeLlama3Rope(Llama3RotaryEmbedding, NativeRope):
    """Llama 3's rope, which differs only in its table."""
