"""Sound that arrives bit by bit, and the turns of speech in it. The methods block: call them in a thread."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import av
import numpy as np

from baton.models.transcription import SAMPLE_RATE
from baton.server.media.audio import TELEPHONE_FORMATS
from baton.server.media.voice import FRAME_SAMPLES, VoiceDetector

PER_MILLISECOND = SAMPLE_RATE // 1000
SHORTEST_SPEECH = 3 * FRAME_SAMPLES  # so that a click interrupts nobody
PAUSE = 7 * FRAME_SAMPLES  # of silence, after which the turn has likely ended
HYSTERESIS = 0.7  # of the threshold, above which speech that has begun goes on


class Decoder:
    """Turns a stream of "pcm", "pcmu" or "pcma" into float32 samples at SAMPLE_RATE."""

    def __init__(self, format: str, rate: int) -> None:
        name = TELEPHONE_FORMATS[format].codec if format in TELEPHONE_FORMATS else "pcm_s16le"
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(name, "r"))
        self._codec.sample_rate, self._codec.layout = rate, "mono"
        self._resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        self._sample_bytes, self._rest = 2 if format == "pcm" else 1, b""

    def decode(self, data: bytes) -> np.ndarray:
        data = self._rest + data
        end = len(data) - len(data) % self._sample_bytes  # a client may cut its stream within a sample
        self._rest = data[end:]
        frames = self._codec.decode(av.Packet(data[:end])) if end else []
        parts = [part.to_ndarray()[0] for frame in frames for part in self._resampler.resample(frame)]
        return np.concatenate([np.empty(0, np.float32), *parts])


@dataclass(frozen=True)
class Detection:
    threshold: float
    padding: int  # samples before the speech that belong to its turn
    silence: int  # samples that end a turn


class Change(NamedTuple):
    kind: Literal["started", "paused", "resumed", "stopped"]
    sample: int  # counted from the first of the stream
    samples: np.ndarray | None = None  # of the turn so far, when it pauses or stops


class Microphone:
    """Keeps the samples that belong to no turn yet."""

    def __init__(self) -> None:
        self.start = self.end = 0  # of the samples that it has, counted from the first of the stream
        self._parts = deque[np.ndarray]()
        self._detector, self._judged = VoiceDetector(), 0
        self.is_speaking = self._is_paused = False
        self._contrary = 0  # the last samples that belie `is_speaking`: speech before a turn, or silence within one

    def hear(self, samples: np.ndarray, detection: Detection | None) -> list[Change]:
        """Adds samples, and says what they change. With `detection`, those that lie before any turn are dropped."""
        self._parts.append(samples)
        self.end += len(samples)
        probabilities = self._detector.hear(samples)
        if not detection:
            self._judged += FRAME_SAMPLES * len(probabilities)
            return []
        changes = [change for probability in probabilities for change in self._judge(probability, detection)]
        if not self.is_speaking:
            self._take_until(self._judged - self._contrary - detection.padding)
        return changes

    def take(self) -> np.ndarray:
        """Gives up all its samples, and forgets the turn that has begun."""
        self.is_speaking, self._is_paused, self._contrary = False, False, 0
        return self._take_until(self.end)

    def _judge(self, probability: float, detection: Detection) -> Iterator[Change]:
        self._judged += FRAME_SAMPLES
        is_speech = probability >= detection.threshold * (HYSTERESIS if self.is_speaking else 1)
        self._contrary = 0 if is_speech == self.is_speaking else self._contrary + FRAME_SAMPLES
        if not self.is_speaking:
            if self._contrary >= SHORTEST_SPEECH:
                self._take_until(self._judged - self._contrary - detection.padding)
                self.is_speaking, self._contrary = True, 0
                yield Change("started", self.start)
        elif self._contrary and self._contrary >= detection.silence:
            self.is_speaking, self._is_paused, self._contrary = False, False, 0
            yield Change("stopped", self._judged, self._take_until(self._judged))
        elif self._is_paused != (self._contrary >= PAUSE):
            self._is_paused = not self._is_paused
            so_far = np.concatenate(self._parts)[: self._judged - self.start] if self._is_paused else None
            yield Change("paused" if self._is_paused else "resumed", self._judged, so_far)

    def _take_until(self, end: int) -> np.ndarray:
        taken = [np.empty(0, np.float32)]
        while self.start < end:
            head, rest = np.split(self._parts.popleft(), [end - self.start])
            taken.append(head)
            self.start += len(head)
            if len(rest):
                self._parts.appendleft(rest)
        return np.concatenate(taken)
