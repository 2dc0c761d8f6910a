"""Decodes a clip of sound. These functions block: call them in a thread."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby

import av
import numpy as np

from baton.errors import BadRequest

# Playlists are left out: reading one would open the files and addresses that it names.
CLIP_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,asf"
CHECK_RATE = 8000


def decode_clip(data: bytes, rate: int, seconds: tuple[float, float], param: str) -> np.ndarray:
    """Decodes a clip in any common format to float32 mono at `rate`. A long one is refused before its end."""
    shortest, longest = seconds
    parts = [np.empty(0, np.float32), *_mono_parts(data, rate, longest, param)]
    count = sum(map(len, parts))
    if not shortest * rate <= count <= longest * rate:
        raise BadRequest(f"{param}: the clip must last from {shortest:g} to {longest:g} seconds", param)
    samples = np.concatenate(parts)
    if not np.isfinite(samples).all():
        raise BadRequest(f"{param}: the clip has samples that are not finite", param)
    return samples


def decode_recording(data: bytes, rate: int, longest: float, param: str) -> Iterator[np.ndarray]:
    """Decodes as `decode_clip` does, but bit by bit."""
    count = 0
    for part in _mono_parts(data, rate, longest, param):
        count += len(part)
        if count > longest * rate:
            raise BadRequest(f"{param}: the clip is longer than the limit of {longest:g} seconds", param)
        if not np.isfinite(part).all():
            raise BadRequest(f"{param}: the clip has samples that are not finite", param)
        yield part


def check_clip(data: bytes, longest: float, param: str) -> None:
    """Refuses a clip that is damaged or too long. A header may lie, so it decodes up to `longest`, keeping nothing."""
    for _ in decode_recording(data, CHECK_RATE, longest, param):
        pass


def _not_audio(param: str) -> BadRequest:
    return BadRequest(f"{param}: this is not audio in a common format, or it is damaged", param)


def _mono_parts(data: bytes, rate: int, longest: float, param: str) -> Iterator[np.ndarray]:
    """Yields samples until just past `longest` seconds. It averages channels: FFmpeg's downmix changes loudness."""
    options, count = {"format_whitelist": CLIP_FORMATS}, 0
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            for _, frames in groupby(_frames(container), _form):  # files that were joined may differ in that
                resampler = av.AudioResampler("fltp", rate=rate)
                for planes in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                    yield planes.to_ndarray().mean(0)
                    count += planes.samples
                    if count > longest * rate:
                        return
    except (av.FFmpegError, ValueError, IndexError):
        raise _not_audio(param) from None
    if not count:
        raise _not_audio(param)


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """Decodes as a player does: it passes over a packet that is damaged, and ends where the file was cut."""
    with suppress(av.InvalidDataError, av.EOFError):
        for packet in container.demux(container.streams.audio[0]):
            with suppress(av.FFmpegError):
                yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))


def _form(frame: av.AudioFrame) -> object:
    return frame.sample_rate, frame.layout.name, frame.format.name
