"""Streams the frames of an utterance out of the engine."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from baton.errors import ApiError, not_finite
from baton.models.ar.inputs import engine_input
from baton.models.prompt import Prompt
from baton.models.speech import SPOKEN, UTTERANCE_KEY, Encoded, Utterance
from baton.stages.ar.client import Frames
from baton.stages.ar.generate import engine_seed
from baton.telemetry.traces import start_detached

LARGEST_CHUNK = 16


class WorkerExtension:
    """Methods that the stage can call in each worker. vLLM mixes these into its worker's class."""

    model_runner: Any

    def forget_utterance(self, key: str) -> int:
        return self.model_runner.model_state.forget(key)

    @torch.inference_mode()
    def encode_clip(self, samples: bytes) -> Encoded:
        """Has the model encode a clip of float32 samples. Only plain types cross to a worker and back."""
        clip = torch.tensor(np.frombuffer(samples, np.float32), device=self.model_runner.device)
        return {name: tensor.tolist() for name, tensor in self.model_runner.model.encode_clip(clip).items()}


class FrameSource:
    def __init__(self, engine: AsyncLLM) -> None:
        self.remembered = 0  # utterances whose frames the workers kept, when one was last forgotten
        self._engine = engine

    async def generate(self, utterance: Utterance) -> AsyncGenerator[Frames, None]:
        """Yields one frame, then chunks that double: the first sound comes soon, and the rest in few messages."""
        key, size = uuid.uuid4().hex, 1
        pending = np.empty((0, utterance.frame_codes), np.int32)
        spoken = [] if utterance.spoken is None else utterance.spoken.tolist()
        prompt = await asyncio.to_thread(engine_input, utterance.prompt + Prompt.of_text(*[0] * len(spoken)))
        parameters = self._parameters(utterance, key, spoken)
        try:
            async with aclosing(self._engine.generate(prompt, parameters, key)) as outputs:
                async for output in outputs:
                    [written] = output.outputs
                    pending = np.concatenate([pending, _codes(written, utterance.frame_codes)])
                    if len(pending) >= size or written.finish_reason:
                        yield Frames(pending, written.finish_reason)
                        pending, size = pending[:0], min(2 * size, LARGEST_CHUNK)
        finally:
            start_detached(self._forget(key))

    async def encode_clip(self, samples: np.ndarray) -> Encoded:
        [encoded, *_] = await self._engine.collective_rpc("encode_clip", args=(samples.tobytes(),))
        return encoded

    def _parameters(self, utterance: Utterance, key: str, spoken: list[list[int]]) -> SamplingParams:
        room = min(utterance.max_frames, self._engine.model_config.max_model_len - len(utterance.prompt))
        return SamplingParams(
            max_tokens=room - len(spoken),
            seed=engine_seed(utterance.seed),
            stop_token_ids=[utterance.stop_token],
            logprobs=utterance.frame_codes,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={**utterance.options, UTTERANCE_KEY: key, SPOKEN: spoken},
        )

    async def _forget(self, key: str) -> None:
        with suppress(EngineDeadError):
            self.remembered = max(await self._engine.collective_rpc("forget_utterance", args=(key,)))


def _codes(written: Any, frame_codes: int) -> np.ndarray:
    """The codes [frames, codes] in an output of the engine, without the frame that ends the utterance."""
    if written.finish_reason not in (None, "stop", "length"):
        raise ApiError("The engine gave up on this request.")
    codes = np.array(written.logprobs.token_ids, np.int32).reshape(-1, 1 + frame_codes)[:, 1:]
    if (codes < 0).any():
        raise not_finite("sound")
    return codes[:-1] if written.finish_reason == "stop" else codes
