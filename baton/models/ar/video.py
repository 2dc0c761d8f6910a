"""Reads chosen frames of a video through PyAV, and decodes little else. All of it blocks: call it in a thread."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile
from typing import Any

import av
import av.filter
import numpy as np

from baton.errors import BadRequest
from baton.models.size import Size

# Playlists are left out: reading one would open the files and addresses that it names.
CONTAINERS = "mov,matroska,avi,mpegts,ogg,flv,asf,gif"
LARGEST_FRAME = 8192 * 4352
UNNOTICED_STRETCH = 0.02
MOST_REWRITTEN_PIXELS = 120 * 30 * 1920 * 1080
MOST_B_FRAMES = 16
MOST_PIXELS = 128 * 2560 * 1440  # over the chosen frames, which are held together


class Video:
    """A video file, indexed by its packets' times without decoding. It raises `BadRequest` for a bad file."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with self._open() as (container, stream):
            packets, self._starts_late = _shown_packets(container, stream)
            self.size = _shown_size(stream)
            self._tick, stated_rate = stream.time_base, stream.average_rate or stream.guessed_rate or Fraction(1)
        if not packets:
            raise _refusal("the video has no frames")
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
        """The index of the frame that a player shows at that time."""
        if self._rate:
            return min(int(seconds * float(self._rate)), len(self) - 1)
        return bisect_right(self._times, self._times[0] + Fraction(str(seconds)) / self._tick) - 1

    def frames(self, indices: Sequence[int], most_pixels: int = LARGEST_FRAME) -> np.ndarray:
        """Decodes frames as a player shows them, to 8-bit RGB [frames, height, width, 3]. `indices` must not fall.

        Frames of more than `most_pixels` are scaled down, one by one.
        """
        scale = min(1, math.sqrt(most_pixels / math.prod(self.size)))
        size = Size(*(max(1, round(side * scale)) for side in self.size))
        if len(indices) * math.prod(size) > MOST_PIXELS:
            raise _refusal(f"{len(indices)} frames of {size} are too many pixels; scale the video down or shorten it")
        with self._open() as (container, stream):
            stream.thread_type = "AUTO"
            decoded = self._decode(container, stream, [self._times[index] for index in indices])
            first = next(decoded)
            renderer = _Renderer(first, size)
            first_pixels = renderer.render(first)
            pixels = np.empty((len(indices), *first_pixels.shape), np.uint8)
            pixels[0] = first_pixels
            for row, frame in enumerate(decoded, 1):
                pixels[row] = renderer.render(frame)
        return pixels

    def normalised_file(self) -> bytes:
        """Returns the file for a reader that takes the stored frames and at most turns them, as vLLM's do.

        If such a reader would not see what a player shows, it is a new file of the player's frames.
        """
        with self._open() as (container, stream):
            decoded = self._decode(container, stream, self._times)
            first = next(decoded)
            is_stretched = abs(self.size.width / stream.width - 1) > UNNOTICED_STRETCH
            is_mirrored = len(_turning_filters(first)) % 2  # each filter mirrors, so two of them only turn
            is_reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
            if not (is_stretched or is_mirrored or is_reordered or self._starts_late):
                return self._data
            if len(self) * math.prod(self.size) > MOST_REWRITTEN_PIXELS:
                raise _refusal(
                    "this model cannot read the video as it is stored, and it is too long to be converted "
                    "here. Shorten it, or convert it with: ffmpeg -i IN -vf scale=iw*sar:ih,setsar=1 OUT.mp4"
                )
            renderer = _Renderer(first, self.size)
            frames = map(renderer.render, chain([first], decoded))
            return _write_mp4(frames, self._times, self._tick, len(self) / self.seconds)

    def _decode(self, container: Any, stream: Any, times: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Yields each time's frame. It seeks one key frame early: some streams are whole only a while after one."""
        frames, frame, reached = self._timed_frames(container, stream), None, self._times[0] - 1
        for time in times:
            key = self._keys[max(0, bisect_right(self._keys, time) - 2)] if self._keys else reached
            if time >= key > reached + 1 and container.format.name.startswith(("mov", "matroska")):
                container.seek(key, stream=stream)
                frames = self._timed_frames(container, stream)
            while reached < time:
                frame_time, frame = next(frames, (None, None))
                if frame is None:
                    raise _refusal("the video is damaged: some of its frames cannot be read")
                reached = time if frame_time is None else frame_time
            assert frame is not None
            yield frame

    def _timed_frames(self, container: Any, stream: Any) -> Iterator[tuple[int | None, av.VideoFrame]]:
        """Yields (time, frame) in display order. AVI has only decoding times, so its frames take those in turn."""
        packets = container.demux(stream)
        if container.format.name != "avi":
            return ((frame.pts, frame) for packet in packets for frame in packet.decode())
        whole = dropwhile(lambda packet: self._keys and not packet.is_keyframe, packets)
        frames = (frame for packet in whole for frame in packet.decode())
        return zip(self._times, _with_last_held(frames) if self._starts_late else frames, strict=False)

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        options = {"format_whitelist": CONTAINERS, "max_pixels": str(LARGEST_FRAME)}
        try:
            with av.open(io.BytesIO(self._data), "r", options=options, metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise _refusal("the video has no frames")
                yield container, container.streams.video[0]
        except (av.FFmpegError, ValueError):
            raise _refusal(
                "this is not a video in a common format, such as MP4, WebM or MOV, or it is damaged"
            ) from None


class _Renderer:
    """Scales frames to one size, as a recorded call may change its own, and turns them by their display matrix."""

    def __init__(self, first: av.VideoFrame, size: Size) -> None:
        self._size, self._graph = size, av.filter.Graph()
        source = self._graph.add_buffer(width=size.width, height=size.height, format="rgb24", time_base=Fraction(1))
        turns = [self._graph.add(name) for name in _turning_filters(first)]
        self._graph.link_nodes(source, *turns, self._graph.add("buffersink")).configure()

    def render(self, frame: av.VideoFrame) -> np.ndarray:
        height, width = self._size
        method = "BILINEAR" if (frame.height, frame.width) == self._size else "BICUBIC"
        self._graph.vpush(frame.reformat(width, height, "rgb24", interpolation=method))
        return self._graph.vpull().to_ndarray()


def _refusal(reason: str) -> BadRequest:
    return BadRequest(f"messages: {reason}", "messages")


def _with_last_held(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Repeats the last frame at the end: in a cut stream, the first B-frames may have a packet but give no frame."""
    last = []
    for frame in frames:
        last = [frame]
        yield frame
    yield from last * MOST_B_FRAMES


def _write_mp4(frames: Iterable[np.ndarray], times: Sequence[int], tick: Fraction, rate: float) -> bytes:
    """Encodes RGB frames as an MP4, quickly and with next to no loss."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        options = {"preset": "ultrafast", "crf": "10"}
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options=options)
        stream.pix_fmt, stream.codec_context.time_base = "yuv444p", tick
        for time, pixels in zip(times, frames, strict=True):
            if not stream.codec_context.is_open:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = time - times[0], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def _turning_filters(frame: av.VideoFrame) -> list[str]:
    """The filters that apply a frame's display matrix [[a, b], [c, d]], which takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    is_transposed = abs(b) > abs(a)
    across, down = (c, b) if is_transposed else (a, d)
    needed = {"transpose": is_transposed, "hflip": across < 0, "vflip": down < 0}
    return [name for name, is_needed in needed.items() if is_needed]


def _shown_size(stream: Any) -> Size:
    """The size at which a player shows the stream: with square pixels, before any turn."""
    if not (stream.width and stream.height):
        raise ValueError("the stream has no size")
    return Size(stream.height, max(1, round(stream.width * (stream.sample_aspect_ratio or 1))))


def _shown_packets(container: Any, stream: Any) -> tuple[list[tuple[int, int, bool]], bool]:
    """Lists (time, duration, is key frame) for each packet that is shown, in display order.

    Also says whether any packet came before the first key frame. Those cannot be shown.
    """
    packets = [
        (packet.dts if packet.pts is None else packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard)
        for packet in container.demux(stream)
        if packet.size and (packet.pts, packet.dts) != (None, None)
    ]
    whole = list(dropwhile(lambda packet: not packet[2], packets)) or packets
    shown = [
        (time, duration, is_key)
        for time, duration, is_key, is_discarded in whole
        if time >= whole[0][0] and not is_discarded
    ]
    return sorted(shown), len(whole) < len(packets)
