"""One replica of a `Synthesiser`, which speaks without a language model. Requests take turns in one thread."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from baton.models.speech import SpeechRequest
from baton.rpc.messages import Load
from baton.stages.acoustic.client import Sound, to_pcm
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec


class SynthesiserStage(Stage):
    def __init__(self, spec: ReplicaSpec) -> None:
        family = spec.open_family()
        self._synthesiser = spec.import_class(family)(family.checkpoint, spec.threads)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="speak")
        self._requests, self._counters = 0, Counter(passes=0, chunks=0)
        self._worked_at = time.monotonic()

    async def speak(self, request: SpeechRequest) -> AsyncGenerator[Sound, None]:
        pieces = self._synthesiser.speak(request)
        self._requests += 1
        try:
            while sound := await asyncio.wrap_future(self._thread.submit(self._next, pieces, time.monotonic())):
                yield sound
            yield Sound(b"", "stop")
        finally:
            self._requests -= 1

    def _next(self, pieces: Iterator[np.ndarray], asked: float) -> Sound | None:
        began = time.monotonic()
        if (samples := next(pieces, None)) is None:
            return None
        self._counters.update(passes=1, chunks=1)
        self._worked_at = time.monotonic()
        return Sound(to_pcm(samples), None, {"queue": began - asked, "decode": time.monotonic() - began})

    def load(self) -> Load:
        return Load(min(self._requests, 1), max(self._requests - 1, 0), 0, {**self._counters})

    def worked_at(self) -> float:
        return self._worked_at
