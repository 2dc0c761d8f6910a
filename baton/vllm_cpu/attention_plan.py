"""Which cache slots each query of a step reads. Worked out once a step, for all layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

FREE_PADDING = 128  # keys; reading this many more costs less than a call of its own


@dataclass(frozen=True)
class Group:
    """Requests that share one attention call: several that decode, or one that prefills."""

    requests: int
    rows: slice | Tensor  # of the step's queries
    slots: slice | Tensor  # of the cache, equally many for each request
    mask: Tensor | None  # [requests, 1, queries, keys], true where a query sees a key


@dataclass(frozen=True)
class Batch:
    starts: np.ndarray  # [requests + 1], each request's first query row
    lengths: np.ndarray  # [requests], with this step's tokens
    blocks: np.ndarray  # [requests, blocks]
    block_size: int
    spans: Mapping[int, Sequence[tuple[int, int]]]  # by request; first and last token, which all see each other
    _groups: dict[int | None, list[Group]] = field(default_factory=dict)

    @property
    def is_decode_only(self) -> bool:
        return bool(self.starts[-1] == len(self.lengths))

    def groups(self, window: int | None) -> list[Group]:
        if window not in self._groups:
            counts = np.diff(self.starts)
            firsts = np.maximum(self.lengths - counts + 1 - window, 0) if window else np.zeros_like(self.lengths)
            decodes = _group_by_length(np.flatnonzero(counts == 1), self.lengths - firsts)
            self._groups[window] = [
                *(self._decode(requests, firsts[requests]) for requests in decodes),
                *(self._prefill(request, firsts[request], window) for request in np.flatnonzero(counts > 1)),
            ]
        return self._groups[window]

    def _decode(self, requests: np.ndarray, firsts: np.ndarray) -> Group:
        lengths = self.lengths[requests, None]
        tokens = firsts[:, None] + np.arange((lengths[:, 0] - firsts).max())
        is_real = tokens < lengths
        # Padding repeats the request's own last token: a mask would not hide another request's NaN.
        slots = self._slots(requests[:, None], np.minimum(tokens, lengths - 1))
        mask = None if is_real.all() else torch.from_numpy(is_real)[:, None, None]
        return Group(len(requests), _index(self.starts[requests]), slots, mask)

    def _prefill(self, request: int, first: int, window: int | None) -> Group:
        start, stop = map(int, self.starts[request : request + 2])
        keys = np.arange(first, self.lengths[request])
        queries = keys[start - stop :, None]
        mask = keys <= queries
        for opening, closing in self.spans.get(request, ()):
            mask |= ((opening <= queries) & (queries <= closing)) & (keys <= closing)
        if window:
            mask &= keys > queries - window
        return Group(1, slice(start, stop), self._slots(request, keys), torch.from_numpy(mask)[None, None])

    def _slots(self, requests: np.ndarray | int, tokens: np.ndarray) -> slice | Tensor:
        blocks = self.blocks[requests, tokens // self.block_size].astype(np.int64)
        return _index((blocks * self.block_size + tokens % self.block_size).ravel())


def _group_by_length(requests: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Splits requests so that padding to a group's longest at most doubles anyone's keys."""
    while len(requests):
        longest = lengths[requests].max()
        is_near = lengths[requests] >= min(longest / 2, longest - FREE_PADDING)
        yield requests[is_near]
        requests = requests[~is_near]


def _index(indices: np.ndarray) -> slice | Tensor:
    """Turns indices into a slice if they are consecutive, because that copies nothing, or else into a tensor."""
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return torch.from_numpy(indices.astype(np.int64))
