"""Transcription over HTTP, against transformers' pipeline on the same Whisper."""

import io
import wave
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np
from transformers import pipeline

from baton.bench.device import default_device
from baton.bench.rows import Row, compare, seconds
from baton.bench.server import client_of, serving
from baton.errors import StartError
from baton.launch.process import ServerProcess
from baton.launch.settings import DEFAULT_VOICE, DEFAULT_WHISPER
from baton.models.hub.source import fetch_checkpoint
from baton.models.transcription import SAMPLE_RATE

SENTENCES = (
    "The ferry leaves at nine, and the rain had stopped before dawn.",
    "Please open the window, and let the morning in.",
    "Nobody in the village could remember a colder winter.",
    "She carried the letters across the bridge in a wooden box.",
    "The price of bread has doubled since the harvest failed.",
    "We will meet again when the work on the harbour is done.",
    "A small dog followed the children all the way to school.",
    "He read the last page twice, and then put out the lamp.",
)
SENTENCES_IN_A_CLIP = 6  # which make about 24 seconds


def measure_transcription(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    folder, files = fetch_checkpoint(DEFAULT_WHISPER).folder, _spoken_clips()
    clips = list(map(_samples_of, files))
    duration = sum(map(len, clips)) / SAMPLE_RATE
    device, dtype = default_device()
    theirs = pipeline("automatic-speech-recognition", str(folder), device=device, dtype=dtype)

    def baseline() -> float:
        greedy = {"language": "en", "num_beams": 1}  # by default, the pipeline searches five beams
        return duration / seconds(lambda: [theirs(clip, generate_kwargs=greedy) for clip in clips])

    with serving(str(folder), shares_gpu=True) as client:

        def transcribe(file: bytes) -> None:
            answer = client.post("/v1/audio/transcriptions", files={"file": file}, data={"language": "en"})
            if len(answer.raise_for_status().json()["text"].split()) < 8 * SENTENCES_IN_A_CLIP:
                raise StartError(f"The transcript is too short: {answer.text}")

        def ours(clients: int) -> float:
            with ThreadPoolExecutor(clients) as pool:
                return duration / seconds(lambda: list(pool.map(transcribe, files)))

        theirs(clips[0])  # to warm up
        for name in names:
            rate = partial(ours, int(name.partition("-")[2]))
            rate()  # likewise
            yield compare(name, "audio s/s", rate, baseline)


def _spoken_clips() -> list[bytes]:
    """A WAV file that begins with each of the sentences."""
    texts = [" ".join(islice(cycle(SENTENCES), first, first + SENTENCES_IN_A_CLIP)) for first in range(len(SENTENCES))]
    fields = {"response_format": "wav", "sample_rate": SAMPLE_RATE, "seed": 1}
    with ServerProcess(DEFAULT_VOICE) as server, client_of(server.url) as client:
        answers = [client.post("/v1/audio/speech", json={"input": text, **fields}) for text in texts]
    return [answer.raise_for_status().content for answer in answers]


def _samples_of(file: bytes) -> np.ndarray:
    with wave.open(io.BytesIO(file)) as reader:
        return np.frombuffer(reader.readframes(reader.getnframes()), "<i2").astype(np.float32) / 32768
