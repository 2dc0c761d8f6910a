"""Decodes whatever chunks are waiting, together, in a thread of its own."""

import asyncio
import queue
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from baton.models.vocoder import Stream, Vocoder
from baton.stages.acoustic.client import to_pcm
from baton.stages.runtime.worker import Worker

FREE_PADDING = 48  # frames; decoding this many for nothing costs less than a pass of its own


def next_batch(lengths: Sequence[int], budget: int) -> list[int]:
    """The indices of the oldest chunk and of those that go with it, without doubling the work by padding."""
    chosen = [0]
    for index in range(1, len(lengths)):
        sizes = [lengths[member] for member in (*chosen, index)]
        if len(sizes) * max(sizes) <= min(budget, max(2 * sum(sizes), sum(sizes) + FREE_PADDING)):
            chosen.append(index)
    return chosen


@dataclass(eq=False)
class _Chunk:
    stream: Stream
    codes: np.ndarray
    samples: Future[np.ndarray] = field(default_factory=Future)


class Batcher:
    def __init__(self, vocoder: Vocoder, worker: Worker, pass_frames: int) -> None:
        self.counters = Counter(passes=0, chunks=0, frames=0)
        self._vocoder, self._worker, self._pass_frames = vocoder, worker, pass_frames
        self._inbox: queue.SimpleQueue[_Chunk] = queue.SimpleQueue()
        self._waiting: list[_Chunk] = []
        worker.start(self._run)

    @property
    def queued(self) -> int:
        return self._inbox.qsize() + len(self._waiting)

    async def decode(self, stream: Stream, codes: np.ndarray) -> bytes:
        """The 16-bit samples of a stream's next chunk. The chunk after it must wait for them."""
        chunk = _Chunk(stream, codes)
        self._inbox.put(chunk)
        return to_pcm(await asyncio.wrap_future(chunk.samples))

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            while not self._waiting or not self._inbox.empty():
                self._waiting.append(self._inbox.get())
            self._waiting.sort(key=lambda chunk: chunk.stream.frames > 0)  # who has heard nothing yet goes first
            chosen = next_batch([len(chunk.codes) for chunk in self._waiting], self._pass_frames)
            batch = [self._waiting[index] for index in chosen]
            self._waiting = [chunk for chunk in self._waiting if chunk not in batch]
            if wanted := [chunk for chunk in batch if chunk.samples.set_running_or_notify_cancel()]:
                self._answer(wanted)

    def _answer(self, batch: list[_Chunk]) -> None:
        for chunk, outcome in zip(batch, self._worker.run_pass(batch, self._decode_pass), strict=True):
            if isinstance(outcome, Exception):
                chunk.samples.set_exception(outcome)
            else:
                chunk.samples.set_result(outcome.float().numpy())

    def _decode_pass(self, batch: list[_Chunk]) -> list[torch.Tensor]:
        self.counters.update(passes=1, chunks=len(batch), frames=sum(len(chunk.codes) for chunk in batch))
        codes = [torch.tensor(chunk.codes).long() for chunk in batch]
        return self._vocoder.decode([chunk.stream for chunk in batch], codes)
