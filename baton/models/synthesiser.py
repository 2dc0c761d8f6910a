"""What the acoustic stage asks of a family that speaks without a language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from baton.models.checkpoint import Checkpoint
from baton.models.speech import Caption, SpeechRequest


class Synthesiser(ABC):
    """Turns text into samples by itself, on a CPU and with `threads` threads."""

    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        self.checkpoint, self.threads = checkpoint, threads

    @abstractmethod
    def speak(self, request: SpeechRequest) -> Iterator[np.ndarray]:
        """Yields samples from -1 to 1, in pieces of whole frames. Requests take turns between pieces, in one thread."""

    def speak_with_captions(self, request: SpeechRequest) -> Iterator[tuple[np.ndarray, list[Caption] | None]]:
        """Yields what `speak` does, each piece with what is said when in it. By default, that is not known."""
        return ((samples, None) for samples in self.speak(request))
