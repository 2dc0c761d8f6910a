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


def check_clip(data: bytes, longest: float, param: str) -> None:
    """Refuses a clip that is damaged or too long. A header may lie, so it decodes up to `longest`, keeping nothing."""
    count = sum(map(len, _mono_parts(data, CHECK_RATE, longest, param)))
    if count > longest * CHECK_RATE:
        raise BadRequest(f"{param}: the clip is longer than the limit of {longest:g} seconds", param)
    if not count:
        raise _not_audio(param)


def _not_audio(param: str) -> BadRequest:
    return BadRequest(f"{param}: this is not audio in a common format, or it is damaged", param)


def _mono_parts(data: bytes, rate: int, longest: float, param: str) -> Iterator[np.ndarray]:
    """Yields samples until just past `longest` seconds. It averages channels: FFmpeg's downmix changes loudness."""
    resampler, options, count = av.AudioResampler("fltp", rate=rate), {"format_whitelist": CLIP_FORMATS}, 0
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            for frame in chain(container.decode(container.streams.audio[0]), [None]):
                for planes in resampler.resample(frame):
                    yield planes.to_ndarray().mean(0)
                    count += planes.samples
                    if count > longest * rate:
                        return
    except (av.FFmpegError, ValueError, IndexError):
        raise _not_audio(param) from None
