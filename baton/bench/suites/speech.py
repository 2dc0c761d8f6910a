"""Speech over HTTP: how soon it begins, how fast it comes, and what more streams bring."""

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import httpx

from baton.bench.models import choose_model, has_voices
from baton.bench.rows import ROUNDS, Row, summarise
from baton.bench.server import serving
from baton.models.speech import Speaker

STREAMS = (1, 8, 32)
SPEECH_ROWS = [*(f"speech-{kind}-{streams}" for kind in ("first", "rtf") for streams in STREAMS), "speech-16"]
TEXT = "{number}. The ferry leaves at nine, and the rain had stopped before dawn."
REQUESTS_PER_STREAM = 4
FEWEST_REQUESTS = 24
MAX_FRAMES = 250


@dataclass(frozen=True)
class Round:
    """The times of one round of requests."""

    first_seconds: float  # the median over the requests
    last_seconds: float  # likewise
    waited_seconds: float  # summed over the requests
    audio_seconds: float  # likewise
    wall_seconds: float

    @property
    def throughput(self) -> float:
        """Seconds of audio for each second of the round."""
        return self.audio_seconds / self.wall_seconds


def measure_speech(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    source, family = choose_model(models, names[0], has_voices)
    speaker = family.speaker
    assert speaker is not None
    with serving(source) as client:

        @cache
        def rounds(streams: int) -> list[Round]:
            return [_round(client, speaker, streams) for _ in range(ROUNDS)]

        _round(client, speaker, max(STREAMS))  # to warm up
        for name in names:
            kind, _, streams = name.rpartition("-")
            measured = rounds(int(streams))
            if kind == "speech-first":
                yield summarise(name, "ms", [(1e3 * one.first_seconds, 1e3 * one.last_seconds) for one in measured])
            elif kind == "speech-rtf":
                yield summarise(name, "s", [(one.waited_seconds, one.audio_seconds) for one in measured])
            else:
                pairs = zip(measured, rounds(1), strict=True)
                yield summarise(name, "audio s/s", [(many.throughput, single.throughput) for many, single in pairs])


def _round(client: httpx.Client, speaker: Speaker, streams: int) -> Round:
    """Sends a round of requests, `streams` at a time."""

    def listen(number: int) -> tuple[float, float, float]:
        """Returns the seconds to the first audio and to the last, and the seconds of audio."""
        body = {
            "input": TEXT.format(number=number),
            "voice": speaker.voices[0],
            "seed": number,
            "response_format": "pcm",
            "max_new_tokens": MAX_FRAMES,
        }
        began = time.perf_counter()
        with client.stream("POST", "/v1/audio/speech", json=body) as reply:
            arrivals = [(time.perf_counter() - began, len(data)) for data in reply.raise_for_status().iter_bytes()]
        last = time.perf_counter() - began
        first = arrivals[0][0] if arrivals else last
        samples = sum(size for _, size in arrivals) / 2  # of 16 bits
        return first, last, samples / speaker.sample_rate

    requests = max(FEWEST_REQUESTS, REQUESTS_PER_STREAM * streams)
    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        firsts, lasts, lengths = zip(*pool.map(listen, range(requests)), strict=True)
    wall = time.perf_counter() - began
    return Round(statistics.median(firsts), statistics.median(lasts), sum(lasts), sum(lengths), wall)
