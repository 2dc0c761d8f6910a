"""Reads chosen frames of a video through PyAV, and decodes little else. All of it blocks: call it in a thread."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import av
import numpy as np

from baton.errors import BadRequest

# Playlists are left out: reading one would open the files and addresses that it names.
CONTAINERS = "mov,matroska,avi,mpegts,ogg,flv,asf,gif"
LARGEST_FRAME = 8192 * 4352
MOST_PIXELS = 128 * 2560 * 1440  # over the chosen frames, which are held together


class Video:
    """Built from the packets' times, without decoding. Raises `BadRequest`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with self._open() as (container, stream):
            packets = sorted(
                (packet.dts if packet.pts is None else packet.pts, packet.duration or 0, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.size and not packet.is_discard and (packet.pts, packet.dts) != (None, None)
            )
            self._tick, stated_rate = stream.time_base, stream.average_rate or stream.guessed_rate or Fraction(1)
        if not packets:
            raise BadRequest("messages: the video has no frames", "messages")
        self._times = [time for time, _, _ in packets]
        self._keys = [time for time, _, is_key in packets if is_key]
        # A container rounds times to its own ticks, so a constant rate is constant only to within one.
        drift = np.subtract(self._times, self._times[0]) - np.arange(len(self)) / float(stated_rate * self._tick)
        self._rate = stated_rate if np.abs(drift).max() <= 1 else None
        span = (self._times[-1] + max(packets[-1][1], 1) - self._times[0]) * self._tick
        self.seconds = float(len(self) / self._rate if self._rate else span)

    def __len__(self) -> int:
        return len(self._times)

    def index_at(self, seconds: float) -> int:
        """Of the frame that a player shows at that time."""
        if self._rate:
            return min(int(seconds * float(self._rate)), len(self) - 1)
        return bisect_right(self._times, self._times[0] + Fraction(str(seconds)) / self._tick) - 1

    def frames(self, indices: Sequence[int]) -> np.ndarray:
        """Upright 8-bit RGB, [frames, height, width, 3], for indices that do not fall."""
        with self._open() as (container, stream):
            decoded = self._decode(container, stream, [self._times[index] for index in indices])
            first = next(decoded)
            if len(indices) * first.width * first.height > MOST_PIXELS:
                raise BadRequest(
                    f"messages: {len(indices)} frames of {first.width}x{first.height} are too many pixels; "
                    "scale the video down or shorten it",
                    "messages",
                )
            pixels = np.empty((len(indices), *_upright(first, first).shape), np.uint8)
            pixels[0] = _upright(first, first)
            for row, frame in enumerate(decoded, 1):
                pixels[row] = _upright(frame, first)
        return pixels

    def _decode(self, container: Any, stream: Any, times: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Skips to the key frame before the nearest: some streams are whole only a while after one."""
        frames, frame, reached = container.decode(stream), None, self._times[0] - 1
        for time in times:
            key = self._keys[max(0, bisect_right(self._keys, time) - 2)] if self._keys else reached
            if time >= key > reached + 1 and container.format.name.startswith(("mov", "matroska")):
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            while reached < time:
                if (frame := next(frames, None)) is None:
                    raise BadRequest("messages: the video is damaged: some of its frames cannot be read", "messages")
                reached = time if frame.pts is None else frame.pts
            assert frame is not None
            yield frame

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        options = {"format_whitelist": CONTAINERS, "max_pixels": str(LARGEST_FRAME)}
        try:
            with av.open(io.BytesIO(self._data), "r", options=options, metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise BadRequest("messages: the video has no frames", "messages")
                yield container, container.streams.video[0]
        except (av.FFmpegError, ValueError):
            raise BadRequest(
                "messages: this is not a video in a common format, such as MP4, WebM or MOV, or it is damaged",
                "messages",
            ) from None


def _upright(frame: av.VideoFrame, first: av.VideoFrame) -> np.ndarray:
    """At the size of the first frame: a recording of a call may change its size on the way."""
    pixels = frame.to_ndarray(format="rgb24", width=first.width, height=first.height)
    return np.rot90(pixels, round(first.rotation / 90))
