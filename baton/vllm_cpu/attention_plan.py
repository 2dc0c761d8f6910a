"""Which cache slots each query of a step reads. Worked out once a step, for all layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

FREE_PADDING = 128  # keys; reading this many more costs less than a call of its own


@dataclass(frozen=True)
class Group:
    """Requests that share one call of torch's attention: several that decode, or one that prefills."""

    requests: int
    rows: slice | Tensor  # of the step's queries
    slots: Tensor  # of the cache, equally many for each request
    mask: Tensor | None  # [requests, 1, queries, keys], true where a query sees a key


@dataclass(frozen=True)
class Prefill:
    """A request with several tokens in the step."""

    rows: slice  # of the step's queries
    slots: Tensor  # of its keys in the cache
    ranges: Tensor  # [queries, 2], the first and the last of those keys that each sees

    @cached_property
    def group(self) -> Group:
        keys = torch.arange(len(self.slots))
        mask = (self.ranges[:, :1] <= keys) & (keys <= self.ranges[:, 1:])
        return Group(1, self.rows, self.slots, mask[None, None])


@dataclass
class Batch:
    """A step's requests. Its arrays are int32, and views of the buffers that vLLM fills anew for each step."""

    starts: np.ndarray  # [requests + 1], each request's first query row
    lengths: np.ndarray  # [requests], the keys of each, with this step's
    blocks: np.ndarray  # [requests, blocks]
    block_size: int
    spans: Mapping[int, Sequence[tuple[int, int]]]  # by request; first and last token, which all see each other
    is_causal: bool = True  # or else every query sees all its request's keys, as when those are an encoder's
    slot_mapping: Tensor | None = None  # where an encoder's keys go; vLLM sets it
    _decodes: dict[int | None, list[Group]] = field(default_factory=dict)  # by window, as is the next
    _prefills: dict[int | None, list[Prefill]] = field(default_factory=dict)

    @property
    def is_decode_only(self) -> bool:
        return bool(self.starts[-1] == len(self.lengths))

    def decodes(self, window: int | None) -> list[Group]:
        """The requests that have one token in the step, in groups of similar lengths."""
        if window not in self._decodes:
            firsts = np.maximum(self.lengths - window, 0) if window else np.zeros_like(self.lengths)
            groups = _group_by_length(np.flatnonzero(np.diff(self.starts) == 1), self.lengths - firsts)
            self._decodes[window] = [self._decode(requests, firsts[requests]) for requests in groups]
        return self._decodes[window]

    def prefills(self, window: int | None) -> list[Prefill]:
        if window not in self._prefills:
            self._prefills[window] = [self._prefill(one, window) for one in np.flatnonzero(np.diff(self.starts) > 1)]
        return self._prefills[window]

    def _decode(self, requests: np.ndarray, firsts: np.ndarray) -> Group:
        lengths = self.lengths[requests, None]
        tokens = firsts[:, None] + np.arange((lengths[:, 0] - firsts).max())
        is_real = tokens < lengths
        # Padding repeats the request's own last token: a mask would not hide another request's NaN.
        slots = self._slots(requests[:, None], np.minimum(tokens, lengths - 1))
        mask = None if is_real.all() else torch.from_numpy(is_real)[:, None, None]
        return Group(len(requests), torch.from_numpy(self.starts[requests]).long(), slots, mask)

    def _prefill(self, request: int, window: int | None) -> Prefill:
        start, stop = map(int, self.starts[request : request + 2])
        length = int(self.lengths[request])
        queries = np.arange(length - (stop - start), length)
        firsts = np.maximum(queries + 1 - window, 0) if window else np.zeros_like(queries)
        lasts = queries.copy() if self.is_causal else np.full_like(queries, length - 1)
        for opening, closing in self.spans.get(request, ()):
            lasts[(opening <= queries) & (queries <= closing)] = min(closing, length - 1)
        ranges = torch.from_numpy(np.stack([firsts, lasts], 1) - firsts[0])
        return Prefill(slice(start, stop), self._slots(request, np.arange(firsts[0], length)), ranges)

    def _slots(self, requests: np.ndarray | int, tokens: np.ndarray) -> Tensor:
        blocks = self.blocks[requests, tokens // self.block_size].astype(np.int64)
        return torch.from_numpy((blocks * self.block_size + tokens % self.block_size).ravel())


def _group_by_length(requests: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Splits requests so that padding to a group's longest at most doubles anyone's keys."""
    while len(requests):
        longest = lengths[requests].max()
        is_near = lengths[requests] >= min(longest / 2, longest - FREE_PADDING)
        yield requests[is_near]
        requests = requests[~is_near]
