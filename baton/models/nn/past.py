"""What a causal network remembers of each stream, so that a chunk needs none of the earlier ones computed again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.models.vocoder import Stream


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
        self._padded_frames = max(new)
        self._has_new_stream = 0 in done
        self._stored: Tensor | None = None  # [batch, values]: what the layers have yet to take
        # A new stream has no memory. Another's fills its row, and `extend` puts padding in its place.
        filler = next((memory for memory in memories if memory is not None), None)
        if filler is not None:
            self._stored = torch.stack([filler if memory is None else memory for memory in memories])
        self._kept: list[Tensor] = []
        self._rows = torch.arange(len(new), device=device)[:, None]

    @classmethod
    def of(cls, streams: Sequence[Stream], chunks: Sequence[Tensor], device: torch.device) -> "Past":
        return cls([one.memory for one in streams], [one.frames for one in streams], [*map(len, chunks)], device)

    def steps_done(self, chunk: Tensor) -> Tensor:
        """How many steps came before this chunk [batch, steps, width], at its level of the codec: [batch, 1]."""
        return self._done * (chunk.shape[1] // self._padded_frames)

    def extend(self, chunk: Tensor, padding: Tensor) -> Tensor:
        """Returns the chunk with the steps that came before it in front, and remembers its last ones.

        `padding`, [batch, count, width], says how many steps that is, and stands in for them at a stream's start.
        """
        batch, count, width = padding.shape
        before = padding
        if self._stored is not None:
            before = self._stored[:, : count * width].view(batch, count, width)
            self._stored = self._stored[:, count * width :]
            if self._has_new_stream:
                before = torch.where(self._done[..., None] == 0, padding, before)
        joined = torch.cat([before, chunk], 1)
        last = self._new * (chunk.shape[1] // self._padded_frames) + torch.arange(count, device=chunk.device)
        self._kept.append(joined[self._rows, last].flatten(1))
        return joined

    def pass_on(self, streams: Sequence[Stream], chunks: Sequence[Tensor]) -> None:
        """Gives each stream its memory for the next pass. It is a copy, so that a stream that ends frees its own."""
        memories = [memory.clone() for memory in torch.cat(self._kept, 1)]
        for stream, memory, chunk in zip(streams, memories, chunks, strict=True):
            stream.memory = memory
            stream.frames += len(chunk)
