"""One replica of a `Synthesiser`, which speaks without a language model. Requests take turns in one thread."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from baton.fairness import FairPool
from baton.models.speech import Caption, SpeechRequest
from baton.rpc.messages import Load
from baton.stages.acoustic.client import Sound, to_pcm
from baton.stages.runtime.freezing import StepWatch
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.telemetry.traces import current_trace


class SynthesiserStage(Stage):
    def __init__(self, spec: ReplicaSpec) -> None:
        family = spec.open_family()
        self._synthesiser = spec.import_class(family)(family.checkpoint, spec.threads)
        self._thread, self._watch = FairPool(1, "speak"), StepWatch(spec.patience)
        self._requests, self._counters = 0, Counter(passes=0, chunks=0)
        # A request's pieces are spoken one after the other, so the one that is made ahead delays no other.
        self._locks = WeakValueDictionary[object, asyncio.Lock]()

    async def speak(self, request: SpeechRequest) -> AsyncGenerator[Sound, None]:
        pieces, trace = self._synthesiser.speak_with_captions(request), current_trace()
        self._requests += 1
        try:
            async with self._locks.setdefault((trace.share, trace.request_id), asyncio.Lock()):
                while sound := await self._thread.run(trace.share, partial(self._next, pieces, time.monotonic())):
                    yield sound
            yield Sound(b"", "stop")
        finally:
            self._requests -= 1

    def _next(self, pieces: Iterator[tuple[np.ndarray, list[Caption] | None]], asked: float) -> Sound | None:
        began = time.monotonic()
        with self._watch.stepping():
            samples, captions = next(pieces, (None, None))
        if samples is None:
            return None
        self._counters.update(passes=1, chunks=1)
        seconds = {"queue": began - asked, "decode": time.monotonic() - began}
        return Sound(to_pcm(samples), None, seconds, captions=captions)

    def load(self) -> Load:
        return Load(min(self._requests, 1), max(self._requests - 1, 0), 0, {**self._counters})

    def worked_at(self) -> float:
        return self._watch.worked_at

    async def check_health(self) -> None:
        self._watch.check()
