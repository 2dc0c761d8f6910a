"""Pieces that several families' networks are made of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from baton.kernels.native.library import can_run
from baton.kernels.native.operations import rms_norm, silu_gate
from baton.models.nn.linear import Linear
from baton.models.weights import Slot

CPU_ROWS = {torch.float32: 256, torch.bfloat16: 1024}


class RmsNorm(nn.RMSNorm):
    def forward(self, rows: Tensor) -> Tensor:
        if can_run(rows) and self.eps is not None and rows.dtype == self.weight.dtype:
            return rms_norm(rows, None, self.weight, float(self.eps))[0]
        return super().forward(rows)


class GatedMlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up = Linear(width, 2 * inner, bias=False)
        self.down = Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        # A CPU's products are at full speed from CPU_ROWS rows on, and more need fresh memory for the inner tensor.
        enough = CPU_ROWS.get(hidden.dtype) if hidden.is_cpu and not torch.compiler.is_compiling() else None
        if enough and len(hidden) >= 2 * enough:
            return torch.cat([self(rows) for rows in hidden.chunk(len(hidden) // enough)])
        gate_up = self.gate_up(hidden)
        if can_run(gate_up):
            return self.down(silu_gate(gate_up))
        gate, up = gate_up.chunk(2, -1)
        return self.down(silu(gate) * up)

    def slots(self, gate_up: Sequence[str], down: str) -> dict[str, Slot]:
        return self.gate_up.slots(gate_up) | self.down.slots([down])


def sinusoids(times: Tensor, frequencies: int) -> Tensor:
    """Embeds float32 [times] as [times, cosines then sines]."""
    exponents = torch.arange(frequencies, dtype=torch.float32, device=times.device) / frequencies
    angles = times[:, None] * torch.exp(-math.log(10000) * exponents)
    return torch.cat([angles.cos(), angles.sin()], -1)


def seeded_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Gaussian noise, drawn on the CPU so that a seed means the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")


def to_patches(image: Tensor, patch: int) -> Tensor:
    """Cuts [channels, height, width] into [rows, columns, values]. Within a patch, the channel runs fastest."""
    channels, height, width = image.shape
    cut = image.reshape(channels, height // patch, patch, width // patch, patch)
    return cut.permute(1, 3, 2, 4, 0).flatten(2)


def from_patches(patches: Tensor, patch: int) -> Tensor:
    rows, columns, _ = patches.shape
    cut = patches.reshape(rows, columns, patch, patch, -1)
    return cut.permute(4, 0, 2, 1, 3).reshape(-1, rows * patch, columns * patch)
