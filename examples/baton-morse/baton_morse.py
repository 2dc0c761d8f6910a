"""A family that speaks Morse code. Its checkpoint is a `config.json` with the code and the pitch of each voice."""

from collections.abc import Iterator

import numpy as np

from baton.errors import BadRequest
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.speech import Speaker, SpeechRequest
from baton.models.synthesiser import Synthesiser

RATE, DOT = 24000, 1200  # samples a second, and in a dot
BEATS = {".": [1, 0], "-": [1, 1, 1, 0], " ": [0, 0]}


class Morse(Family):
    title = "Morse code"
    synthesiser = "baton_morse:Key"
    chats = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        voices = tuple(checkpoint.config["pitches"])
        self.speaker = Speaker(voices, aliases={"alloy": voices[0]}, sample_rate=RATE, frame_samples=DOT)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "morse"


class Key(Synthesiser):
    def speak(self, request: SpeechRequest) -> Iterator[np.ndarray]:
        code, pitch = self.checkpoint.config["code"], self.checkpoint.config["pitches"][request.voice]
        if unknown := set("".join(request.text.lower().split())) - code.keys():
            raise BadRequest(f"input: Morse code has no {min(unknown)!r}", "input")
        for word in request.text.lower().split():
            signs = " ".join(code[letter] for letter in word) + "   "
            keyed = np.repeat([beat for sign in signs for beat in BEATS[sign]], DOT)
            yield 0.5 * keyed * np.sin(2 * np.pi * pitch / RATE * np.arange(len(keyed)))
