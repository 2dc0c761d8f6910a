"""Strict loading through a name table: a missing, unexpected or misshapen tensor stops the start and is named."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor, nn

from baton.errors import StartError, first_of
from baton.models.checkpoint import Checkpoint, Shape

Tensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Slot:
    """Where one tensor of a checkpoint goes."""

    shape: Shape
    fill: Callable[[Tensor], object]
    target: Tensor | None = None  # if it is only copied there
    writes_to: tuple[Tensor, ...] = ()  # parameters, or views of them; needed of a tensor that two stages hold

    @classmethod
    def of(cls, target: Tensor) -> "Slot":
        return cls(tuple(target.shape), target.detach().copy_, target.detach(), (target.detach(),))


def module_slots(prefix: str, module: nn.Module) -> dict[str, Slot]:
    """The slots of a module whose parameters have the checkpoint's names, after `prefix`."""
    return {prefix + name: Slot.of(parameter) for name, parameter in module.named_parameters()}


@dataclass(frozen=True)
class WeightTable:
    """The tensors of one stage. Names that match `foreign` belong to another stage and are not read."""

    slots: Mapping[str, Slot]
    foreign: str

    def problems(self, shapes: Mapping[str, Shape]) -> list[str]:
        unexpected = [name for name in shapes if name not in self.slots and not re.match(self.foreign, name)]
        return [
            *(f"The checkpoint lacks the tensor {name}" for name in self.slots if name not in shapes),
            *(f"The checkpoint has an unexpected tensor: {name}" for name in unexpected),
            *(
                f"The tensor {name} has the shape {list(shapes[name])}, not {list(slot.shape)}"
                for name, slot in self.slots.items()
                if shapes.get(name, slot.shape) != slot.shape
            ),
        ]

    def verify(self, shapes: Mapping[str, Shape]) -> None:
        if problems := self.problems(shapes):
            raise StartError(first_of(problems))

    def load(self, checkpoint: Checkpoint, tensors: Tensors | None = None) -> None:
        """Fills every slot, from `tensors` if the caller reads the checkpoint's files in its own way."""
        self.verify(checkpoint.shapes)
        self.fill(self.slots, read_tensors(checkpoint, self.slots) if tensors is None else tensors)

    @torch.no_grad()
    def fill(self, names: Iterable[str], tensors: Tensors) -> None:
        """Fills the slots of these names, and passes over any other tensor."""
        unfilled = {name: self.slots[name] for name in names}
        for name, tensor in tensors:
            if slot := unfilled.pop(name, None):
                slot.fill(tensor)
        if unfilled:
            raise StartError(f"The loader did not supply the tensor {first_of(list(unfilled))}")


def read_tensors(checkpoint: Checkpoint, names: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Reads the named tensors one at a time. A mapped file would all count as this process's memory until closed."""
    for path in checkpoint.weight_files:
        prefix = "".join(f"{part}." for part, own in checkpoint.components.items() if own.folder == path.parent)
        with safe_open(path, "pt", backend="pread") as file:
            yield from ((prefix + name, file.get_tensor(name)) for name in file.offset_keys() if prefix + name in names)
