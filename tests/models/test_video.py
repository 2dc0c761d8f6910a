from fractions import Fraction

import numpy as np
import pytest
from transformers.models.minicpmv4_6.video_processing_minicpmv4_6 import MiniCPMV4_6VideoProcessor
from transformers.video_utils import VideoMetadata

from baton.errors import BadRequest
from baton.models.ar.video import Video
from baton.models.minicpm.frames import sample_times
from tests.support.cases import noise_png
from tests.support.videos import encode, number_of, numbered


def sampled(data):
    video = Video(data)
    return [number_of(frame) for frame in video.frames([video.index_at(time) for time in sample_times(video.seconds)])]


@pytest.mark.parametrize(
    ("format", "rate", "count"),
    [
        *((format, Fraction(30000, 1001), 100) for format in ("mp4", "mov", "webm", "mpegts")),
        ("avi", 25, 60),
        ("mp4", 30, 1),
        ("mp4", Fraction(1, 2), 3),
        ("mp4", 1, 128),
        ("mp4", 30, 4111),
        ("webm", 5, 4000),
    ],
)
def test_the_frames_are_those_that_the_authors_choose(format, rate, count):
    metadata = VideoMetadata(total_num_frames=count, fps=float(rate), duration=float(count / rate))
    assert sampled(encode(numbered(count), format, rate)) == list(MiniCPMV4_6VideoProcessor().sample_frames(metadata))


@pytest.mark.parametrize("format", ["mp4", "webm"])
def test_a_variable_frame_rate_is_sampled_by_time(format):
    milliseconds = [0, 100, 200, 300, 400, 900, 1100, 3000, 3100, 3200]
    assert sampled(encode(numbered(10), format, milliseconds=milliseconds, bf="0")) == [0, 5, 6, 7]


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_video_comes_out_upright(turns):
    upright = np.random.default_rng(0).integers(0, 256, (2, 16, 32, 3), np.uint8)
    data = encode(np.rot90(upright, -turns, (1, 2)), "mov", rotation=90 * turns, codec="png")
    np.testing.assert_array_equal(Video(data).frames([0, 1]), upright)


def test_frames_that_would_fill_the_memory_are_refused():
    with pytest.raises(BadRequest, match="5000 frames of 640x360"):
        Video(encode(numbered(1, 360, 640))).frames([0] * 5000)


@pytest.mark.parametrize(
    "data", [b"", noise_png(1), encode(numbered(50))[:-600], b"ffconcat version 1.0\nfile other.mp4\n"], ids=len
)
def test_what_is_no_video_is_named(data):
    with pytest.raises(BadRequest, match=r"not a video|no frames"):
        Video(data).frames([0])


def test_a_stream_without_whole_key_frames_gives_the_frames_of_a_full_decode():
    video = Video(encode(numbered(60), **{"x264-params": "keyint=8:intra-refresh=1"}))
    np.testing.assert_array_equal(video.frames([0, 30, 59]), video.frames(range(60))[[0, 30, 59]])


def test_metadata_in_another_encoding_is_no_damage():
    assert sampled(encode(numbered(11)).replace(b"VideoHandler", b"Vid\xe9oHandler")) == [0, 10]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_mirrored_video_comes_out_as_a_player_shows_it(degrees):
    frames = np.random.default_rng(0).integers(0, 256, (1, 16, 32, 3), np.uint8)
    data = encode(frames, "mov", rotation=degrees, is_mirrored=True, codec="png")
    expected = np.rot90(frames, degrees // 90, (1, 2))[:, :, ::-1]
    np.testing.assert_array_equal(Video(data).frames([0]), expected)


def test_pixels_that_are_not_square_are_made_so():
    frames = Video(encode(numbered(3), **{"x264-params": "sar=2/1"})).frames([2])
    assert (frames.shape, number_of(frames[0])) == ((1, 32, 128, 3), 2)


def test_b_frames_in_avi_come_in_the_order_of_showing():
    video = Video(encode(numbered(30), "avi", codec="libx264", **{"x264-params": "bframes=3:b-adapt=0"}))
    assert [number_of(frame) for frame in video.frames(range(30))] == list(range(30))


@pytest.mark.parametrize("format", ["mp4", "mpegts", "avi"])
def test_a_video_that_starts_between_key_frames_starts_at_the_first(format):
    no_scene_cuts = {"sc_threshold": "1000000000" if format == "avi" else "0"}
    video = Video(encode(numbered(60), format, dropped_packets=10, bf="0", **no_scene_cuts))
    assert [number_of(frame) for frame in video.frames(range(len(video)))] == list(range(25, 60))


def test_large_frames_are_scaled_as_they_are_decoded():
    frames = Video(encode(numbered(4, 360, 640))).frames([3], most_pixels=90 * 160)
    assert (frames.shape, number_of(frames[0])) == ((1, 90, 160, 3), 3)


def test_a_cut_avi_whose_first_b_frames_cannot_be_decoded_is_no_damage():
    open_groups = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:keyint=10:scenecut=0"}
    video = Video(encode(numbered(40), "avi", codec="libx264", dropped_packets=3, **open_groups))
    assert [number_of(frame) for frame in video.frames([0, len(video) - 1])] == [10, 39]
