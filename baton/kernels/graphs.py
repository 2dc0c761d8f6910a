"""CUDA graphs, and a CPU's replays, for a function whose shapes follow from its batch size alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.kernels.native.replay import Recording, Replay

LARGEST_REPLAYED = 16  # beside the products of a larger batch, Python's share is small


def batch_sizes(largest: int) -> list[int]:
    """The batch sizes to capture: powers of two up to 16, then every 16th, then `largest`."""
    return [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest] + [largest]


class GraphsByBatchSize:
    """Replays the smallest graph that holds a batch. Rows must not affect each other, as the spare ones are stale."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        """Captures the graphs. `inputs` are of the largest batch, and become the buffers that the graphs read."""
        self._inputs = inputs
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(batch_sizes(len(inputs[0]))):  # the smaller ones then fit in the largest one's memory
            arguments, graph = [buffer[:size] for buffer in inputs], torch.cuda.CUDAGraph()
            function(*arguments)  # libraries set themselves up on a first call, which cannot be captured
            with torch.cuda.graph(graph, pool):
                self._graphs[size] = graph, function(*arguments)

    def __call__(self, *inputs: Tensor) -> Tensor:
        count = len(inputs[0])
        graph, output = self._graphs[min(size for size in self._graphs if size >= count)]
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[:count].copy_(given)
        graph.replay()
        return output[:count].clone()


class ReplaysByBatchSize:
    """Records the function on a CPU when a batch size first comes, and replays that from then on."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._replays: dict[int, tuple[list[Tensor], Replay | None]] = {}  # each with the buffers that it reads

    def __call__(self, *inputs: Tensor) -> Tensor:
        count = len(inputs[0])
        if count <= LARGEST_REPLAYED and count not in self._replays:
            buffers = [given.clone() for given in inputs]
            result, replay = Recording().run(lambda: self._function(*buffers))
            self._replays[count] = buffers, replay
            return result
        buffers, replay = self._replays.get(count, ([], None))
        if replay is None:
            return self._function(*inputs)
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer.copy_(given)
        return replay().clone()
