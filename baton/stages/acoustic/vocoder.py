"""One replica of the acoustic stage: asks the `ar` stage for an utterance's frames, and decodes them as they come."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np
import torch

from baton.models.nn.network import tune
from baton.models.speech import Utterance
from baton.models.vocoder import Stream
from baton.rpc.deployment import StageClient
from baton.stages.acoustic.batcher import Batcher
from baton.stages.messages import Frames, Load, Sound
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.stages.runtime.weights.borrowing import load_network
from baton.stages.runtime.worker import Worker

CATCH_UP_FRAMES = 64


class AcousticStage(Stage):
    def __init__(self, spec: ReplicaSpec, ar: StageClient) -> None:
        family = spec.open_family()
        vocoder = load_network(str(family.vocoder), spec, family)
        tune(vocoder, is_shared=spec.shares_weights)
        with torch.inference_mode():
            vocoder.warm_up()
        worker = Worker("decoding", torch.device(spec.device), spec.patience)
        self._ar, self._batcher = ar, Batcher(vocoder, worker, spec.config.acoustic.pass_frames)
        self._running = 0

    async def speak(self, utterance: Utterance) -> AsyncGenerator[Sound, None]:
        stream, asked = Stream(), time.monotonic()
        self._running += 1
        try:
            if (spoken := utterance.spoken) is not None:  # decoded only for the state that they leave
                for start in range(0, len(spoken), CATCH_UP_FRAMES):
                    await asyncio.wrap_future(self._batcher.submit(stream, spoken[start : start + CATCH_UP_FRAMES]))
            async with aclosing(self._ar.stream("generate_frames", utterance)) as chunks:
                while frames := await self._next(chunks):
                    samples, came = np.empty(0, np.int16), time.monotonic()
                    if len(frames.codes):
                        samples = await asyncio.wrap_future(self._batcher.submit(stream, frames.codes))
                    seconds, asked = {"generate": came - asked, "decode": time.monotonic() - came}, time.monotonic()
                    yield Sound(samples.tobytes(), frames.finish_reason, seconds, frames.codes)
        finally:
            self._running -= 1

    async def _next(self, chunks: AsyncGenerator[Frames, None]) -> Frames | None:
        async with self._ar.in_reach():
            return await anext(chunks, None)

    def load(self) -> Load:
        return Load(self._running, self._batcher.queued, 0, {**self._batcher.counters})

    def worked_at(self) -> float:
        return self._batcher.worker.worked_at

    async def check_health(self) -> None:
        self._batcher.worker.check()
