"""Address arithmetic between a paged cache, in any memory order, and a run of rows.

A run keeps the cache's order of heads and tokens, so that the pieces to copy are as long as they can be, and
attention can read either order as it lies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.kv_transfer.messages import Arrangement, RefusedTransfer, RowFormat, Write


def row_format(layers: int, heads: int, width: int, dtype: torch.dtype) -> RowFormat:
    return RowFormat(layers, heads, width, str(dtype), dtype.itemsize)


@dataclass(frozen=True)
class PagedCache:
    """One worker's shard of the cache's heads. Each layer is [blocks, heads, tokens, width], with any strides."""

    layers: Sequence[Tensor]
    block_size: int  # of the scheduler's blocks, each of which may be several of the tensors' own
    shard: int = 0
    shards: int = 1

    @property
    def arrangement(self) -> Arrangement:
        layer = self.layers[0]
        return Arrangement(self.shards, heads_first=layer.stride(2) != layer.shape[1] * layer.shape[3])

    @property
    def format(self) -> RowFormat:
        _, heads, _, width = self.layers[0].shape
        return row_format(len(self.layers), heads * self.shards, width, self.layers[0].dtype)

    def regions(self) -> list[tuple[int, int]]:
        """The address and size of each allocation that holds layers."""
        spans: dict[int, tuple[int, int]] = {}
        for layer in self.layers:
            last = sum((size - 1) * stride for size, stride in zip(layer.shape, layer.stride(), strict=True))
            start, stop = layer.data_ptr(), layer.data_ptr() + (last + 1) * layer.element_size()
            storage = layer.untyped_storage().data_ptr()
            low, high = spans.get(storage, (start, stop))
            spans[storage] = min(low, start), max(high, stop)
        return [(low, high - low) for low, high in spans.values()]

    def pieces(self, blocks: Sequence[int], write: Write) -> np.ndarray:
        """The copies that make up this shard of a write, as [pieces, (source address, destination address, bytes)]."""
        destination = write.destination
        if destination.format != self.format:
            raise RefusedTransfer(f"the cache holds {self.format}, but the destination takes {destination.format}")
        if write.start + destination.rows > len(blocks) * self.block_size:
            raise RefusedTransfer(f"{len(blocks)} blocks hold fewer than {write.start + destination.rows} tokens")
        sources, sizes = zip(*(self._spans(layer, blocks, write) for layer in self.layers), strict=True)
        size = np.concatenate(sizes)
        base = destination.address + self.shard * destination.rows * destination.format.bytes // self.shards
        return np.stack([np.concatenate(sources), base + size.cumsum() - size, size], 1)

    def _spans(self, layer: Tensor, blocks: Sequence[int], write: Write) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and sizes of a layer's part, in the run's order, with neighbours joined."""
        _, heads, tokens_per_block, width = layer.shape
        start, stop = write.start, write.start + write.destination.rows
        firsts = np.arange(start - start % tokens_per_block, stop, tokens_per_block).clip(start)
        counts = np.diff(firsts, append=stop)
        slots = np.asarray(blocks, np.int64)[firsts // self.block_size] * self.block_size + firsts % self.block_size
        offsets = slots // tokens_per_block * layer.stride(0) + slots % tokens_per_block * layer.stride(2)
        if self.arrangement.heads_first:
            offsets = (np.arange(heads)[:, None] * layer.stride(1) + offsets).ravel()
            sizes = np.tile(counts * width, heads)
        else:
            sizes = counts * heads * width
        starts = np.flatnonzero(np.append(True, offsets[1:] != offsets[:-1] + sizes[:-1]))
        value_bytes = layer.element_size()
        return layer.data_ptr() + offsets[starts] * value_bytes, np.add.reduceat(sizes, starts) * value_bytes


def read_run(values: Tensor, format: RowFormat, arrangement: Arrangement) -> Tensor:
    """A run's flat values as [layers, rows, heads, width]: a view, unless its heads came in several shards."""
    outer, heads = (arrangement.shards, format.layers), format.heads // arrangement.shards
    if arrangement.heads_first:
        return values.view(*outer, heads, -1, format.width).permute(1, 3, 0, 2, 4).flatten(2, 3)
    return values.view(*outer, -1, heads, format.width).permute(1, 2, 0, 3, 4).flatten(2, 3)
