"""CUDA graphs for a function whose shapes follow from its batch size alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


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
