"""Cuts a recording at silences, into pieces that a model can read. These functions block: call them in a thread."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.models.transcription import PIECE_SECONDS, SAMPLE_RATE
from baton.server.media.voice import VoiceDetector

Samples = NDArray[np.float32]  # mono, at SAMPLE_RATE

PIECE_SAMPLES = PIECE_SECONDS * SAMPLE_RATE
STEP = SAMPLE_RATE // 50  # samples, over which loudness is measured
EARLIEST_CUT_SECONDS = 18
PAUSE_STEPS = 25  # half a second, so that a pause between sentences is quieter than one between words
QUIET = 0.01  # of full scale: the loudest that sound without a voice may be, to count as silence
VOICED = 0.3  # the detector's probability


@dataclass(frozen=True)
class Piece:
    start: float  # seconds into the recording
    samples: np.ndarray
    seems_voiceless: bool  # but is too loud to be taken for silence


def cut_at_silences(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroups samples into pieces of up to PIECE_SECONDS. Each but the last ends at its quietest late moment."""
    pending, count = [], 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count > PIECE_SAMPLES:
            rest = np.concatenate(pending)
            while len(rest) > PIECE_SAMPLES:
                piece, rest = np.split(rest, [_quietest_moment(rest[:PIECE_SAMPLES])])
                yield piece.copy()  # which lets go of the rest
            pending, count = [rest], len(rest)
    if count:
        yield np.concatenate(pending)


def unless_silent(start: float, samples: np.ndarray) -> Piece | None:
    """The piece that a model is to hear, if there is anything in it. Given silence, a model would make words up."""
    detector, peak = VoiceDetector(), np.abs(samples).max()
    gain = np.clip(0.5 / max(peak, 1e-6), 1, 30)  # the detector misses a voice that was recorded faintly
    for second in np.split(samples, range(SAMPLE_RATE, len(samples), SAMPLE_RATE)):
        if (detector.hear((gain * second).astype(np.float32)) > VOICED).any():
            return Piece(start, samples, seems_voiceless=False)
    return Piece(start, samples, seems_voiceless=True) if _loudness(samples).max(initial=0) > QUIET else None


def _quietest_moment(samples: np.ndarray) -> int:
    earliest = EARLIEST_CUT_SECONDS * SAMPLE_RATE
    over_a_pause = np.convolve(_loudness(samples[earliest:]), np.ones(PAUSE_STEPS), "valid")
    last_quietest = len(over_a_pause) - 1 - int(over_a_pause[::-1].argmin())
    return earliest + STEP * (last_quietest + PAUSE_STEPS // 2)


def _loudness(samples: np.ndarray) -> np.ndarray:
    """The standard deviation in each step, which leaves out a microphone's constant offset."""
    return samples[: len(samples) // STEP * STEP].reshape(-1, STEP).std(1)
