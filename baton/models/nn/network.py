"""A network that a second stage runs: plain torch, built from a checkpoint's sizes and loaded strictly."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor, nn

from baton.kernels.quantisation import STORED, fill_quantised
from baton.models.checkpoint import Checkpoint
from baton.models.nn.linear import Linear, projections
from baton.models.weights import Tensors, WeightTable, read_tensors

INT8_ROWS = 4608  # the sums of an int8 product take twice the memory of a bfloat16 one's results


class Block(nn.Module):
    """A layer whose work before and after attention sees only rows, and so compiles once for every batch."""

    project: Callable[..., Any]
    finish: Callable[..., Any]
    most_rows: int | None = None  # the most that `finish` takes at once

    def in_pieces(self, finish: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Calls `finish` on equal pieces of tensors that have the same rows, none larger than `most_rows`."""
        pieces = math.ceil(len(rows[0]) / self.most_rows) if self.most_rows else 1
        if pieces <= 1:
            return finish(*rows)
        return torch.cat([finish(*piece) for piece in zip(*(one.tensor_split(pieces) for one in rows), strict=True)])

    def compile_halves(self) -> None:
        options: dict[str, Any] = {"fullgraph": True, "dynamic": True, "recompile_limit": 32}
        self.project, self.finish = torch.compile(self.project, **options), torch.compile(self.finish, **options)


class Network(nn.Module, ABC):
    @classmethod
    @abstractmethod
    def build(cls, checkpoint: Checkpoint) -> Self:
        """Builds the network at the checkpoint's sizes, without its weights."""

    @abstractmethod
    def weight_table(self) -> WeightTable: ...

    def prepare(self) -> None:
        """Works out whatever follows from the weights, once they are loaded.

        A replica that borrows its weights does not call this, so keep the results in parameters or persistent buffers.
        """

    @classmethod
    def outline(cls, checkpoint: Checkpoint) -> Self:
        with torch.device("meta"):
            return cls.build(checkpoint)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None = None,
        alter: Callable[[Tensors], Tensors] = iter,
    ) -> Self:
        """Builds and fills the network. `alter` may change the checkpoint's tensors on their way, before 8 bits."""
        network = cls.outline(checkpoint)
        table = network.allocate(device, dtype, quantization).weight_table()
        table.load(checkpoint, alter(read_tensors(checkpoint, table.slots)))
        network.prepare()
        return network

    def allocate(self, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> Self:
        """Gives a network that was built on the meta device its number types and its memory, unfilled."""
        self.to(dtype)
        for module in self.modules():
            if quantization and isinstance(module, Linear):
                module.quantise(STORED[quantization])
            if quantization == "int8" and isinstance(module, Block):
                module.most_rows = INT8_ROWS
        return self.to_empty(device=device).requires_grad_(False).eval()


def tune(network: nn.Module, compiles: bool = False, is_shared: bool = False) -> None:
    """Makes a loaded network as fast as it gets on its device. Weights that are shared stay as they are."""
    # The compiler cannot look into a weight that is packed for a CPU.
    private = [] if is_shared else [one for one in projections(network) if not (compiles and one.weight.is_cpu)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(Linear.pack_weight, private))
    for module in network.modules():
        if compiles and isinstance(module, Block):
            module.compile_halves()


def random_weight(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """A weight of small random values, in bfloat16 as the published checkpoints are."""
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.03, 0.03)


def fill_at_random(network: nn.Module) -> None:
    """Gives a network random weights in the place of loading, for a benchmark."""
    for parameter in network.requires_grad_(False).parameters():
        parameter.copy_(random_weight(parameter.shape, parameter.device))
    for layer in projections(network):
        if layer.is_quantised:
            fill_quantised(layer.weight, layer.scales, random_weight(layer.weight.shape, layer.weight.device))
