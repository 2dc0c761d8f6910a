"""Videos made for tests."""

import io
from fractions import Fraction

import av
import numpy as np

CODECS = {"mp4": "libx264", "mov": "libx264", "webm": "libvpx-vp9", "mpegts": "libx264", "avi": "mpeg4"}


def numbered(count, height=32, width=64):
    """Frames whose number can be read back after lossy coding: its bits are stripes."""
    bits = np.arange(count)[:, None] >> np.arange(16) & 1
    return np.broadcast_to((255 * bits).repeat(width // 16, 1)[:, None, :, None], (count, height, width, 3))


def number_of(frame):
    stripes = frame.mean((0, 2)).reshape(16, -1).mean(1)
    return int((stripes > 127) @ (1 << np.arange(16)))


def encode(
    frames, format="mp4", rate=10, milliseconds=None, rotation=0, is_mirrored=False, dropped_packets=0, **options
):
    """With `milliseconds`, each frame is shown at its own time. A player turns them anticlockwise by `rotation`."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as container:
        stream = container.add_stream(options.pop("codec", CODECS[format]), rate, options={"g": "25", **options})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24" if stream.codec_context.name == "png" else "yuv420p"
        if milliseconds:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        container.start_encoding()
        packets = []
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8), "rgb24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            packets += stream.encode(frame)
        container.mux([*packets, *stream.encode(None)][dropped_packets:])
    return buffer.getvalue()
