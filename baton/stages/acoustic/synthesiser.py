"""One replica of an acoustic stage that has no `ar` stage before it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import numpy as np

from baton.models.speech import SpeechRequest
from baton.stages.acoustic.samples import to_16_bits
from baton.stages.messages import Load, Sound
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec


class SoloStage(Stage):
    def __init__(self, spec: ReplicaSpec) -> None:
        family = spec.open_family()
        self._synthesiser = resolve_name(str(family.synthesiser))(family.checkpoint, spec.threads)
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
        return Sound(to_16_bits(samples).tobytes(), None, {"queue": began - asked, "decode": time.monotonic() - began})

    def load(self) -> Load:
        return Load(min(self._requests, 1), max(self._requests - 1, 0), 0, {**self._counters})

    def worked_at(self) -> float:
        return self._worked_at

    async def check_health(self) -> None:
        """A failure in its one thread ends a request, never the thread."""
