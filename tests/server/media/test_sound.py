"""Clips as people have them are read as FFmpeg plays them, and every file that is written opens."""

import numpy as np
import pytest

from baton.errors import BadRequest
from baton.models.sound.clips import decode_clip
from baton.server.media.audio import FORMATS
from tests.support.audio import RATE, encoded, likeness, samples_of

TONE = (8000 * np.sin(np.linspace(0, 70, 2 * RATE) ** 2)).astype(np.int16)


def read(data):
    return decode_clip(data, RATE, (0, 30), "ref_audio")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("speed", [1, 4])
def test_no_sound_is_a_short_silence_that_plays(format, speed):
    samples = samples_of(encoded(TONE[:0], format, speed=speed), format)
    assert 0.1 * RATE < len(samples) < RATE
    assert np.abs(samples).max() <= 1


@pytest.mark.parametrize("rate", [RATE, 44100])
@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\0\x20" + bytes(32)], ids=["bare", "tagged"])
def test_two_joined_mp3s_are_both_read(rate, tag):
    heard = read(tag + encoded(TONE, "mp3") + tag + encoded(TONE[::-1], "mp3", rate))
    assert len(heard) / RATE == pytest.approx(4, abs=0.25)
    assert likeness(heard[-len(TONE) - 1500 :], TONE[::-1].astype(float)) > 0.9


@pytest.mark.parametrize("format", ["aac", "flac", "mp3", "opus", "wav"])
@pytest.mark.parametrize("lacking", [1, 51])
def test_a_file_without_its_last_bytes_is_read(format, lacking):
    heard = read(encoded(TONE, format)[:-lacking])
    assert len(heard) / RATE == pytest.approx(2, abs=0.25)
    assert likeness(heard, TONE.astype(float)) > 0.9


def test_a_file_with_no_whole_packet_is_refused():
    with pytest.raises(BadRequest, match="damaged"):
        read(encoded(TONE, "flac")[:100])
