"""Layers with large weights, which may be held in 8 bits, or laid out for a CPU."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from baton.kernels.packed_linear import Product, pack
from baton.kernels.quantisation import aligned, fill_quantised, quantised_linear
from baton.models.weights import Slot


class Linear(nn.Linear):
    scales: Tensor
    is_quantised = False
    _packed: Product | None = None

    def forward(self, rows: Tensor) -> Tensor:
        if self._packed:
            return self._packed(rows, self.bias)
        if self.is_quantised:
            return quantised_linear(rows, self.weight, self.scales, self.bias)
        return super().forward(rows)

    def quantise(self, stored: torch.dtype) -> None:
        """Makes it an 8-bit layer. Call it before it has memory, so that the full weight is never there."""
        self.weight = nn.Parameter(torch.empty_like(self.weight, dtype=stored), requires_grad=False)
        self.scales = nn.Parameter(self.weight.new_empty(self.out_features, 1, dtype=torch.float32), False)
        self.is_quantised = True

    def pack_weight(self) -> None:
        """Replaces the loaded weight by a private copy, where the device multiplies that faster."""
        if self.is_quantised:
            if self.weight.is_cuda:
                self.weight = nn.Parameter(aligned(self.weight.detach()), requires_grad=False)
        elif packed := pack(self.weight):
            self._packed, self.weight = packed, nn.Parameter(self.weight.new_empty(0), requires_grad=False)

    def slots(self, names: Sequence[str], rows: Sequence[int] = ()) -> dict[str, Slot]:
        """The slots of the checkpoint's projections that this layer stacks, of `rows` rows each or else equal."""
        sizes = list(rows) or [self.out_features // len(names)] * len(names)
        weights = self.weight.detach().split(sizes)
        if self.is_quantised:
            weight_slots = list(map(quantising_slot, weights, self.scales.detach().split(sizes)))
        else:
            weight_slots = list(map(Slot.of, weights))
        slots = {f"{name}.weight": slot for name, slot in zip(names, weight_slots, strict=True)}
        if self.bias is not None:
            biases = self.bias.detach().split(sizes)
            slots |= {f"{name}.bias": Slot.of(bias) for name, bias in zip(names, biases, strict=True)}
        return slots


def projections(network: nn.Module) -> list[Linear]:
    return [module for module in network.modules() if isinstance(module, Linear)]


class Matrix(nn.Module):
    """A large weight [..., rows, width], in the default number type or, with `stored`, in 8 bits."""

    def __init__(self, *shape: int, stored: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=stored), requires_grad=False)
        scales = nn.Parameter(torch.empty(*shape[:-1], 1, dtype=torch.float32), requires_grad=False)
        self.scales = scales if stored else None


class QuantisedTable(Matrix):
    """An 8-bit embedding table. Its rows come out in the number type that was the default when it was built."""

    scales: nn.Parameter

    def __init__(self, rows: int, width: int, stored: torch.dtype) -> None:
        super().__init__(rows, width, stored=stored)
        self.dtype = torch.get_default_dtype()

    def forward(self, ids: Tensor) -> Tensor:
        return (self.weight.view(torch.uint8)[ids].view(self.weight.dtype).float() * self.scales[ids]).to(self.dtype)

    def slots(self, name: str) -> dict[str, Slot]:
        return {f"{name}.weight": quantising_slot(self.weight, self.scales)}


def quantising_slot(weight: Tensor, scales: Tensor) -> Slot:
    return Slot(tuple(weight.shape), partial(fill_quantised, weight, scales), writes_to=(weight, scales))
