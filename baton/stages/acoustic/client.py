"""The calls that `vocoder.VocoderStage` and `synthesiser.SynthesiserStage` answer, and their messages."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.errors import not_finite
from baton.models.speech import Caption, SpeechRequest, Utterance
from baton.rpc.messages import Call
from baton.stages.kind import StageClient


@dataclass(frozen=True)
class Sound:
    pcm: bytes  # 16-bit mono
    finish_reason: str | None  # "stop" or "length" in the last message, which may have no samples
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase, since the last sound
    codes: np.ndarray | None = None  # its frames, from which an utterance can go on after a replica's death
    captions: Sequence[Caption] | None = None  # if the model knows what it says when


def to_pcm(samples: np.ndarray) -> bytes:
    """Turns samples between -1 and 1 into a sound's 16 bits. Raises if one is not finite."""
    if not np.isfinite(samples).all():
        raise not_finite("sound")
    return np.floor(samples * 32768).clip(-32768, 32767).astype(np.int16).tobytes()


class VocoderClient(StageClient):
    def speak(self, utterance: Utterance) -> AsyncGenerator[Sound, None]:
        return self.deployment.stream(Call("speak", (utterance,)))


class SynthesiserClient(StageClient):
    def speak(self, request: SpeechRequest) -> AsyncGenerator[Sound, None]:
        return self.deployment.stream(Call("speak", (request,)))
