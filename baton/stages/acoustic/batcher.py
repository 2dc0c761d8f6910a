"""Decodes whatever chunks are waiting, together, in a thread of its own."""

import queue
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from baton.errors import ApiError
from baton.models.vocoder import Stream, Vocoder
from baton.stages.acoustic.samples import to_16_bits
from baton.stages.runtime.worker import Worker, explained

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
        self._vocoder, self._pass_frames = vocoder, pass_frames
        self._inbox: queue.SimpleQueue[_Chunk] = queue.SimpleQueue()
        self._waiting: list[_Chunk] = []
        self.worker = worker
        self.worker.start(self._run)

    @property
    def queued(self) -> int:
        return self._inbox.qsize() + len(self._waiting)

    def submit(self, stream: Stream, codes: np.ndarray) -> Future[np.ndarray]:
        """Resolves to 16-bit samples. A stream's next chunk must wait for that."""
        chunk = _Chunk(stream, codes)
        self._inbox.put(chunk)
        return chunk.samples

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            while not self._waiting or not self._inbox.empty():
                self._waiting.append(self._inbox.get())
            self._waiting.sort(key=lambda chunk: chunk.stream.frames > 0)  # who has heard nothing yet goes first
            batch = [
                self._waiting[index]
                for index in next_batch([len(one.codes) for one in self._waiting], self._pass_frames)
            ]
            self._waiting = [chunk for chunk in self._waiting if chunk not in batch]
            if batch := [chunk for chunk in batch if chunk.samples.set_running_or_notify_cancel()]:
                self._decode(batch)

    def _decode(self, batch: list[_Chunk]) -> None:
        self.counters.update(passes=1, chunks=len(batch), frames=sum(len(chunk.codes) for chunk in batch))
        try:
            chunks = [torch.tensor(one.codes).long() for one in batch]
            with self.worker.stepping():
                sounds = self._vocoder.decode([one.stream for one in batch], chunks)
        except Exception as error:
            if len(batch) == 1:
                return batch[0].samples.set_exception(explained(error))
            sounds = []
        if not sounds:  # each tries alone, so that only the one at fault fails
            for chunk in batch:
                self._decode([chunk])
            return
        for chunk, samples in zip(batch, (sound.float().numpy() for sound in sounds), strict=True):
            try:
                chunk.samples.set_result(to_16_bits(samples))
            except ApiError as error:
                chunk.samples.set_exception(error)
