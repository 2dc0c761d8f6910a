"""A network that a second stage runs: plain torch, built from a checkpoint's sizes and loaded strictly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import nn

from baton.models.checkpoint import Checkpoint
from baton.models.linear import Linear, projections
from baton.models.weights import WeightTable


class Block(nn.Module):
    """A layer whose work before and after attention sees only rows, and so compiles once for every batch."""

    project: Callable[..., Any]
    finish: Callable[..., Any]

    def compile_halves(self) -> None:
        options: dict[str, Any] = {"fullgraph": True, "dynamic": True, "recompile_limit": 32}
        self.project, self.finish = torch.compile(self.project, **options), torch.compile(self.finish, **options)


class Network(nn.Module, ABC):
    @classmethod
    @abstractmethod
    def build(cls, checkpoint: Checkpoint) -> Self:
        """The network at the checkpoint's sizes, without its weights."""

    @abstractmethod
    def weight_table(self) -> WeightTable: ...

    def prepare(self) -> None:
        """Called once after loading, for whatever is worked out from the weights."""

    @classmethod
    def outline(cls, checkpoint: Checkpoint) -> Self:
        with torch.device("meta"):
            return cls.build(checkpoint)

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, in_fp8: bool = False) -> Self:
        network = cls.outline(checkpoint)
        network.allocate(device, dtype, in_fp8).weight_table().load(checkpoint)
        network.prepare()
        return network

    def allocate(self, device: torch.device, dtype: torch.dtype, in_fp8: bool = False) -> Self:
        """Gives a network that was built on the meta device its memory, unfilled."""
        self.to(dtype)
        for projection in projections(self) if in_fp8 else ():
            projection.quantise()
        return self.to_empty(device=device).requires_grad_(False).eval()


def tune(network: nn.Module, compiles: bool = False) -> None:
    """Makes a loaded network as fast as it gets on its device. Its weights can no longer be read."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the compiler cannot look into a packed weight
        list(pool.map(Linear.lay_out, [one for one in projections(network) if not (compiles and one.weight.is_cpu)]))
    for module in network.modules() if compiles else ():
        if isinstance(module, Block):
            module.compile_halves()


def random_weight(shape: Sequence[int], device: torch.device | None = None) -> torch.Tensor:
    """In bfloat16, as the published checkpoints are."""
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.03, 0.03)


def fill_at_random(network: nn.Module) -> None:
    """In the place of loading, for a benchmark."""
    for parameter in network.requires_grad_(False).parameters():
        parameter.copy_(random_weight(parameter.shape, parameter.device))
