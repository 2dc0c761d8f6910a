"""Encodes speech, through PyAV. These functions block: call them in a thread."""

from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import IO, Any

import av
import numpy as np

OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
SILENCE_SECONDS = 0.25


@dataclass(frozen=True)
class Format:
    content_type: str
    container: str | None = None  # None for bare samples
    codec: str = ""
    bit_rate: int | None = None
    options: dict[str, str] = field(default_factory=dict)
    states_length: bool = False  # in its header, so that only a whole file can have it right


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", 128_000, {"id3v2_version": "0"}),
    "opus": Format("audio/ogg", "ogg", "libopus", 64_000, {"page_duration": "20000"}),
    "aac": Format("audio/aac", "adts", "aac", 96_000),
    "flac": Format("audio/flac", "flac", "flac", options={"metadata_header_padding": "0"}, states_length=True),
    "wav": Format("audio/wav", "wav", "pcm_s16le", options={"fflags": "+bitexact"}, states_length=True),
    "pcm": Format("audio/pcm"),
}
TELEPHONE_FORMATS = {
    "pcmu": Format("audio/pcmu", "mulaw", "pcm_mulaw"),
    "pcma": Format("audio/pcma", "alaw", "pcm_alaw"),
}


class Pipe:
    """A file that cannot seek, so that an encoder writes each byte once and for good."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class Encoder:
    """Writes 16-bit mono samples to `file` in a format, as they come."""

    def __init__(self, file: Pipe | IO[bytes], name: str, rate: int, out_rate: int, speed: float) -> None:
        self._file, self._rate = file, rate
        self._out_rate = 48000 if name == "opus" and out_rate not in OPUS_RATES else out_rate
        self._filter = _filter(rate, self._out_rate, speed) if (self._out_rate, speed) != (rate, 1) else None
        self._samples_in = self._samples_out = 0
        self._container: Any = None
        format = (FORMATS | TELEPHONE_FORMATS)[name]
        if format.container:
            self._container = av.open(file, "w", format.container, options={"flush_packets": "1", **format.options})
            self._stream = self._container.add_stream(format.codec, self._out_rate, layout="mono")
            if format.bit_rate:
                self._stream.bit_rate = min(format.bit_rate, 6 * self._out_rate)
            self._container.start_encoding()

    def write(self, pcm: bytes) -> None:
        if not self._filter:
            self._encode(pcm)
        elif pcm:
            self._filter.push(_frame(pcm, self._rate, self._samples_in))
            self._samples_in += len(pcm) // 2
            self._drain()

    def close(self) -> None:
        if self._filter:
            self._filter.push(None)
            self._drain()
        if not self._samples_out:  # a file without any does not open
            self._encode(bytes(2 * int(SILENCE_SECONDS * self._out_rate)))
        if self._container:
            self._container.mux(self._stream.encode(None))
            self._container.close()

    def _drain(self) -> None:
        with suppress(av.BlockingIOError, av.EOFError):
            while self._filter:
                self._encode(self._filter.pull().to_ndarray().tobytes())

    def _encode(self, pcm: bytes) -> None:
        if not self._container:
            self._file.write(pcm)
        elif pcm:
            self._container.mux(self._stream.encode(_frame(pcm, self._out_rate, self._samples_out)))
        self._samples_out += len(pcm) // 2


def _filter(rate: int, out_rate: int, speed: float) -> Any:
    """Changes speed and rate. `atempo` keeps the pitch, and is best from 0.5 to 2, so a wider change takes two."""
    factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(factor)) for factor in factors if speed != 1),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={out_rate}"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _frame(pcm: bytes, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, np.int16)[None], "s16", "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), position
    return frame
