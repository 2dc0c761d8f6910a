"""A large projection. It may be held in 8 bits, or laid out for a CPU."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from baton.models.fp8 import FP8, fill_fp8, fp8_linear, multiplies_fp8
from baton.models.packed_linear import Product, pack
from baton.models.weights import Slot


class Linear(nn.Linear):
    scales: Tensor
    _is_fp8 = _is_native = False
    _packed: Product | None = None

    def forward(self, rows: Tensor) -> Tensor:
        if self._packed:
            return self._packed(rows, self.bias)
        if not self._is_fp8:
            return super().forward(rows)
        if padding := self.weight.shape[1] - self.in_features:
            rows = pad(rows, (0, padding))
        product = fp8_linear(rows, self.weight, self.scales, self._is_native)[:, : self.out_features]
        return product if self.bias is None else product + self.bias

    def quantise(self) -> None:
        """Before it has memory, so that the weight is never there in full precision."""
        self.weight = nn.Parameter(torch.empty_like(self.weight, dtype=FP8), requires_grad=False)
        self.register_buffer("scales", self.weight.new_empty(self.out_features, 1, dtype=torch.float32))
        self._is_fp8 = True

    def lay_out(self) -> None:
        """Once it is loaded."""
        if self._is_fp8:
            self._is_native = multiplies_fp8(self.weight.device)
            self._pad(-self.out_features % 16, -self.in_features % 16)
        elif packed := pack(self.weight):
            self._packed, self.weight = packed, nn.Parameter(self.weight.new_empty(0), requires_grad=False)

    def _pad(self, rows: int, columns: int) -> None:
        if rows or columns:
            padded = pad(self.weight.detach().view(torch.uint8), (0, columns, 0, rows)).view(FP8)
            self.weight, self.scales = nn.Parameter(padded, requires_grad=False), pad(self.scales, (0, 0, 0, rows))

    def slots(self, names: Sequence[str], rows: Sequence[int] = ()) -> dict[str, Slot]:
        """It may stack several of the checkpoint's projections, of so many rows each."""
        sizes = list(rows) or [self.out_features // len(names)] * len(names)
        slots = {
            f"{name}.{kind}": Slot.of(part)
            for kind, parameter in self.named_parameters()
            for name, part in zip(names, parameter.detach().split(sizes), strict=True)
        }
        if self._is_fp8:
            for name, part, scales in zip(names, self.weight.split(sizes), self.scales.split(sizes), strict=True):
                slots[f"{name}.weight"] = Slot(tuple(part.shape), partial(fill_fp8, part, scales))
        return slots


def projections(network: nn.Module) -> list[Linear]:
    return [module for module in network.modules() if isinstance(module, Linear)]
