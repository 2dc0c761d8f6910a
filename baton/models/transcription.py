"""What the gateway and the `ar` stage need to know about a model that transcribes."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass

import numpy as np

SAMPLE_RATE = 16_000
PIECE_SECONDS = 30  # the most that Whisper reads at once


@dataclass(frozen=True)
class Recording:
    """A piece of a recording, and what is asked of it."""

    samples: np.ndarray  # float32 mono, at SAMPLE_RATE
    language: str | None  # a key of the transcriber's `languages`, or None for it to find out
    seed: int
    temperature: float = 0
    prompt: str = ""  # text that came before, or words to expect
    translates: bool = False  # into English
    wants_segments: bool = False
    wants_drafts: bool = False  # the transcript as it grows
    seems_voiceless: bool = False  # to a detector of speech, which singing or a whisper can mislead


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str
    tokens: tuple[int, ...] = ()
    avg_logprob: float = 0
    no_speech_prob: float = 0


@dataclass(frozen=True)
class Heard:
    """All that has been heard in a piece so far. Each text begins with the one before it."""

    text: str
    language: str | None = None
    segments: tuple[Segment, ...] = ()  # in the last one, if they were asked for
    tokens: int = 0  # that the model has written


class Transcriber(ABC):
    """Runs in an `ar` replica. It is built from vLLM's engine, vLLM's list of the served names, and the family."""

    languages: Mapping[str, str]
    """The English name, in lower case, of each language's code."""

    @abstractmethod
    def transcribe(self, recording: Recording) -> AsyncGenerator[Heard, None]:
        """Yields the transcript, after any drafts of it."""
