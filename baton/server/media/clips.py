"""Decodes the sound that a request brings. These functions block: call them in a thread."""

import io
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np

from baton.errors import BadRequest

# Playlists are left out: reading one would open the files and addresses that it names.
CLIP_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,asf"
CHECK_RATE = 8000


def decode_clip(data: bytes, rate: int, seconds: tuple[float, float], param: str) -> np.ndarray:
    """A clip in any common format, as float32 mono at `rate`. A long one is refused before it is all decoded."""
    shortest, longest = seconds
    parts = [np.empty(0, np.float32), *_mono_parts(data, rate, longest, param)]
    count = sum(map(len, parts))
    if not shortest * rate <= count <= longest * rate:
        raise BadRequest(f"{param}: the clip must last from {shortest:g} to {longest:g} seconds", param)
    if not np.isfinite(samples := np.concatenate(parts)).all():
        raise BadRequest(f"{param}: the clip has samples that are not finite", param)
    return samples


def check_clip(data: bytes, longest: float, param: str) -> None:
    """By decoding it, since a header may lie; but no further than `longest` seconds, and keeping nothing."""
    if (count := sum(map(len, _mono_parts(data, CHECK_RATE, longest, param)))) > longest * CHECK_RATE:
        raise BadRequest(f"{param}: the clip is longer than the limit of {longest:g} seconds", param)
    if not count:
        raise _not_audio(param)


def _not_audio(param: str) -> BadRequest:
    return BadRequest(f"{param}: this is not audio in a common format, or it is damaged", param)


def _mono_parts(data: bytes, rate: int, longest: float, param: str) -> Iterator[np.ndarray]:
    """Up to the first part past `longest` seconds. The mean of the channels: FFmpeg's downmix changes the loudness."""
    resampler, options, count = av.AudioResampler("fltp", rate=rate), {"format_whitelist": CLIP_FORMATS}, 0
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            for frame in chain(container.decode(container.streams.audio[0]), [None]):
                for planes in resampler.resample(frame):
                    yield planes.to_ndarray().mean(0)
                    if (count := count + planes.samples) > longest * rate:
                        return
    except (av.FFmpegError, ValueError, IndexError):
        raise _not_audio(param) from None
