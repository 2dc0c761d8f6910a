"""Sound for tests. The ffmpeg program is a judge of it that is independent of the server's encoder."""

import io
import re
import shutil
import subprocess
import wave

import numpy as np
import pytest

from baton.server.media.audio import Encoder

RATE = 24000


def ffmpeg(content, *options):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    command = ["ffmpeg", "-v", "error", "-i", "-", *options, "-"]
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def encoded(samples, format, rate=RATE, speed=1):
    encoder = Encoder(file := io.BytesIO(), format, RATE, rate, speed)
    encoder.write(samples.tobytes())
    encoder.close()
    return file.getvalue()


def samples_of(content, format):
    pcm = content if format == "pcm" else ffmpeg(content, "-ar", str(RATE), "-f", "s16le")
    return np.frombuffer(pcm, "<i2").astype(float)


def likeness(heard, expected):
    """The best correlation at any delay that an encoder might add: 1 for the same sound, near 0 for another."""
    padded = np.pad(heard, (0, max(0, len(expected) + 2048 - len(heard))))[: len(expected) + 2048]
    return np.correlate(padded, expected).max() / np.linalg.norm(heard) / np.linalg.norm(expected)


def wav_of(samples, rate=16000):
    """A file of 16-bit samples."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.asarray(samples).astype("<i2").tobytes())
    return file.getvalue()


def spoken(server, text, rate=16000, seed=1):
    """The samples of a text in the server's own voice."""
    body = {"input": text, "response_format": "pcm", "sample_rate": rate, "seed": seed}
    return np.frombuffer(server.http.post("/v1/audio/speech", json=body).raise_for_status().content, "<i2")


def heard(server, file):
    return server.client.audio.transcriptions.create(model="whisper-1", file=file).text


def words_of(text):
    return re.findall(r"\w+", text.lower())
