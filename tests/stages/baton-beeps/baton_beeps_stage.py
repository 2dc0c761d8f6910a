"""The oscillator's replica. It is a module of its own, since it imports Ray and the table of kinds must not."""

import time

import numpy as np
from baton_beeps import BEEP, RATE

from baton.rpc.messages import Load
from baton.stages.acoustic.client import Sound, to_pcm
from baton.stages.runtime.replica import Stage


class OscillatorStage(Stage):
    def __init__(self, spec):
        self._beep = to_pcm(0.5 * np.sin(2 * np.pi * spec.section.pitch / RATE * np.arange(BEEP)))
        self._count, self._worked_at = 0, time.monotonic()

    async def speak(self, request):
        for _ in request.text.split():
            self._count, self._worked_at = self._count + 1, time.monotonic()
            yield Sound(self._beep, None)
        yield Sound(b"", "stop")

    def load(self):
        return Load(counters={"beeps": self._count})

    def worked_at(self):
        return self._worked_at
