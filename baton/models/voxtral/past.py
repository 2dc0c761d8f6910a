"""What a causal network remembers of each stream, so that a chunk needs none of the earlier ones computed again."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Past:
    """The memory of a batch of streams, during one pass over chunks that are padded on the right.

    Each layer calls `extend` once, and always in the same order. A stream's memory is those layers' last inputs,
    flattened and joined.
    """

    def __init__(
        self, memories: Sequence[Tensor | None], done: Sequence[int], new: Sequence[int], device: torch.device
    ) -> None:
        """`done` and `new` count each stream's frames before and in its chunk."""
        self._done, self._new = torch.tensor([done, new], device=device)[..., None]
        self._padded, self._has_fresh = max(new), 0 in done
        known = next((memory for memory in memories if memory is not None), None)
        self._stored = None if known is None else torch.stack([known if one is None else one for one in memories])
        self._kept: list[Tensor] = []
        self._rows = torch.arange(len(new), device=device)[:, None]

    def steps_done(self, chunk: Tensor) -> Tensor:
        """[batch, 1]: how many steps came before this [batch, steps, width], at its level."""
        return self._done * (chunk.shape[1] // self._padded)

    def extend(self, chunk: Tensor, opening: Tensor) -> Tensor:
        """The chunk behind the steps that came before it. `opening` stands in for those at a stream's start."""
        batch, count, width = opening.shape
        before = opening
        if self._stored is not None:
            before, self._stored = (
                self._stored[:, : count * width].view(batch, count, width),
                self._stored[:, count * width :],
            )
            before = torch.where(self._done[..., None] == 0, opening, before) if self._has_fresh else before
        joined = torch.cat([before, chunk], 1)
        last = self._new * (chunk.shape[1] // self._padded) + torch.arange(count, device=chunk.device)
        self._kept.append(joined[self._rows, last].flatten(1))
        return joined

    def memories(self) -> list[Tensor]:
        """For the next pass. Copies, so that a stream that ends frees its own."""
        return [memory.clone() for memory in torch.cat(self._kept, 1)]
