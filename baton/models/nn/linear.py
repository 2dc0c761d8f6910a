"""Layers with large weights, which may be held in 8 bits, or laid out for a CPU."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from baton.kernels.packed_linear import Product, pack
from baton.kernels.quantisation import aligned, fill_quantised, quantised_linear
from baton.models.weights import Slot, module_slots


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


def adopt_projections(network: nn.Module, prefix: str, pattern: str) -> None:
    """Replaces those of torch's linear layers whose names, after `prefix`, match by ours, with the same parameters."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear and re.match(pattern, f"{prefix}.{name}.weight"):
            ours = Linear(layer.in_features, layer.out_features, device="meta")
            ours.weight, ours.bias = layer.weight, layer.bias
            network.set_submodule(name, ours)


def slots_of(network: nn.Module, prefix: str) -> dict[str, Slot]:
    """The slots of a network whose layers have the checkpoint's names, after `prefix`, and may be in 8 bits."""
    slots = module_slots(f"{prefix}.", network)
    for name, layer in network.named_modules(prefix=prefix):
        if isinstance(layer, Linear):
            slots.pop(f"{name}.scales", None)
            slots |= layer.slots([name])
    return slots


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
