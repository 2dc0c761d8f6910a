"""One replica of a `Vocoder`: it asks the `ar` stage for an utterance's frames, and decodes them as they come."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import torch

from baton.models.nn.network import tune
from baton.models.speech import Utterance
from baton.models.vocoder import Stream
from baton.rpc.messages import Load
from baton.stages.acoustic.batcher import Batcher
from baton.stages.acoustic.client import Sound
from baton.stages.ar.client import ArClient, Frames
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.stages.runtime.weights.borrowing import load_network
from baton.stages.runtime.worker import Worker

CATCH_UP_FRAMES = 64


class VocoderStage(Stage):
    def __init__(self, spec: ReplicaSpec, ar: ArClient) -> None:
        vocoder = load_network(spec, spec.open_family())
        tune(vocoder, is_shared=spec.shares_weights)
        with torch.inference_mode():
            vocoder.warm_up()
        self._worker = Worker("decoding", torch.device(spec.device), spec.patience)
        self._batcher = Batcher(vocoder, self._worker, spec.section.pass_frames)
        self._ar, self._running = ar, 0

    async def speak(self, utterance: Utterance) -> AsyncGenerator[Sound, None]:
        stream, asked = Stream(), time.monotonic()
        self._running += 1
        try:
            for unheard in (codes for codes in (utterance.lead_in, utterance.spoken) if codes is not None):
                for start in range(0, len(unheard), CATCH_UP_FRAMES):  # decoded only for the state that they leave
                    await self._batcher.decode(stream, unheard[start : start + CATCH_UP_FRAMES])
            async with aclosing(self._ar.generate_frames(utterance)) as chunks:
                while frames := await self._next(chunks):
                    came = time.monotonic()
                    pcm = await self._batcher.decode(stream, frames.codes) if len(frames.codes) else b""
                    seconds = {"generate": came - asked, "decode": time.monotonic() - came}
                    asked = time.monotonic()
                    yield Sound(pcm, frames.finish_reason, seconds, frames.codes)
        finally:
            self._running -= 1

    async def _next(self, chunks: AsyncGenerator[Frames, None]) -> Frames | None:
        async with self._ar.deployment.in_reach():
            return await anext(chunks, None)

    def load(self) -> Load:
        return Load(self._running, self._batcher.queued, 0, {**self._batcher.counters})

    def worked_at(self) -> float:
        return self._worker.worked_at

    async def check_health(self) -> None:
        self._worker.check()
