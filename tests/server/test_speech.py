import base64
import io
import json
import socket
import time
import wave
from http.client import HTTPConnection

import numpy as np
import openai
import pytest

from baton.server.media.audio import Encoder, Pipe
from baton.server.pipelines.sentences import split_text
from tests.support.audio import RATE, likeness, samples_of
from tests.support.cases import LARGEST_SAMPLE_ERROR, cases_of, data_url, events_of

FRAME = 1920
LONG = next(case for case in cases_of("voxtral_tts") if str(case) == "long")
BODY = LONG.content["body"] | {"response_format": "pcm"}
EXPECTED = np.frombuffer(LONG.path.with_suffix(".wav").read_bytes()[44:], "<i2").astype(float)
BOOK = "".join(f"This is sentence number {number} of the book. " for number in range(2600))
TYPES = {"mp3": "mpeg", "opus": "ogg", "aac": "aac", "flac": "flac", "wav": "wav", "pcm": "pcm"}


def speak(server, **fields):
    return server.http.post("/v1/audio/speech", json=BODY | fields)


def streamed(server, **fields):
    *deltas, done = events_of(speak(server, stream_format="sse", **fields).text)
    return [base64.b64decode(delta["audio"]) for delta in deltas], done


@pytest.mark.parametrize("way", [None, "audio", "sse"])
@pytest.mark.parametrize("format", TYPES)
def test_every_format_decodes_to_the_right_length_and_sound(server, format, way):
    if way == "sse":
        pieces, _ = streamed(server, response_format=format)
        assert len(pieces) >= 4
    else:
        response = speak(server, response_format=format, stream_format=way)
        assert response.headers["content-type"] == f"audio/{TYPES[format]}"
        assert ("content-length" in response.headers) == (way is None and format in ("wav", "flac"))
        pieces = [response.content]
    heard = samples_of(b"".join(pieces), format)
    if format in ("flac", "wav", "pcm"):
        assert np.abs(heard - EXPECTED).max() <= 3
    else:
        assert 0 <= len(heard) - len(EXPECTED) <= (0 if format == "opus" else 2048)  # the others pad to their frames
        assert likeness(heard, EXPECTED) > 0.9


def test_a_whole_wav_or_flac_states_its_length(server):
    with wave.open(io.BytesIO(speak(server, response_format="wav").content)) as audio:
        assert audio.getnframes() == len(EXPECTED)
    assert int.from_bytes(speak(server, response_format="flac").content[22:26]) == len(EXPECTED)


def test_what_a_front_end_sends_by_default_gives_mp3(server):
    response = server.client.audio.speech.create(model="tts-1", voice="alloy", input="Hello.", extra_body={"seed": 1})
    assert response.response.headers["content-type"] == "audio/mpeg"
    assert samples_of(response.content, "mp3").any()


def test_the_seed_that_was_picked_repeats_the_sound(server):
    fields = {"input": "Hello.", "response_format": "pcm", "max_new_tokens": 1}
    first = server.http.post("/v1/audio/speech", json=fields | {"voice": "alloy"})
    again = speak(server, **fields, voice={"id": "neutral_female"}, seed=int(first.headers["x-seed"]))
    assert np.abs(samples_of(first.content, "pcm") - samples_of(again.content, "pcm")).max() <= LARGEST_SAMPLE_ERROR


def test_the_first_bytes_come_before_the_last_frame_is_made(server):
    server.wait_until(server.is_idle)
    [before] = server.replicas("voxtral", "ar")
    options = {"model": "voxtral", "voice": BODY["voice"], "input": BODY["input"], "extra_body": {"seed": BODY["seed"]}}
    with server.client.audio.speech.with_streaming_response.create(**options) as response:
        assert next(response.iter_bytes())
        [meanwhile] = server.replicas("voxtral", "ar")
    assert meanwhile["counters"]["generated_tokens"] - before["counters"]["generated_tokens"] < len(EXPECTED) / FRAME


@pytest.mark.parametrize(
    ("limit", "frames", "reason"), [(1, 1, "length"), (7, 7, "length"), (8, 8, "length"), (99, 58, "stop")]
)
def test_a_clients_limit_ends_the_sound_normally(server, limit, frames, reason):
    pieces, done = streamed(server, max_new_tokens=limit)
    assert len(pieces[0]) == 2 * FRAME
    assert np.abs(samples_of(b"".join(pieces), "pcm") - EXPECTED[: frames * FRAME]).max() <= 3
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", reason)
    assert done["usage"] == {"input_tokens": 137, "output_tokens": frames, "total_tokens": 137 + frames}


def test_a_clients_limit_counts_over_all_pieces(server):
    pieces, done = streamed(server, input=BOOK[:20000], max_new_tokens=90)
    assert (len(b"".join(pieces)), done["finish_reason"]) == (90 * 2 * FRAME, "length")


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_of_a_stream(server, speed):
    pieces, _ = streamed(server, speed=speed)
    assert len(pieces) > 2
    assert len(b"".join(pieces)) / 2 == pytest.approx(len(EXPECTED) / speed, rel=0.03)


@pytest.mark.parametrize(("speed", "rate"), [(0.25, RATE), (1.5, RATE), (4, RATE), (1, 44100)])
def test_speed_and_sample_rate_keep_the_pitch(speed, rate):
    encoder = Encoder(pipe := Pipe(), "pcm", RATE, rate, speed)
    for chunk in np.split((9000 * np.sin(2 * np.pi * 440 * np.arange(4 * RATE) / RATE)).astype("<i2"), 50):
        encoder.write(chunk.tobytes())
    encoder.close()
    heard = samples_of(pipe.take(), "pcm")
    assert np.abs(np.fft.rfft(heard)).argmax() * rate / len(heard) == pytest.approx(440, abs=3)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav"])
def test_every_format_takes_every_rate_and_no_sound_at_all(format, rate):
    for seconds in (0, 1):
        encoder = Encoder(pipe := Pipe(), format, RATE, rate, 2)
        encoder.write(EXPECTED[: 2 * seconds * RATE].astype("<i2").tobytes())
        encoder.close()
    assert len(samples_of(pipe.take(), format)) / RATE == pytest.approx(1, abs=0.25)


def test_each_sentence_of_a_long_text_is_spoken_once_and_in_order(server):
    pieces = split_text(text := BOOK[: BOOK.index(". ", 20000) + 1])
    assert "".join(pieces) == text
    with server.counting("voxtral") as done:
        sound, last = streamed(server, input=text, seed=7)
    frames, starts, prompt_tokens = samples_of(b"".join(sound), "pcm").reshape(-1, FRAME), [], 0
    for index, piece in enumerate(pieces):
        opening, alone = streamed(server, input=piece, seed=7 + index, max_new_tokens=1)
        prompt_tokens += alone["usage"]["input_tokens"]
        if opening:  # by likeness, because rounding in a batch may move one code by a level
            [start] = np.flatnonzero(np.corrcoef(samples_of(opening[0], "pcm"), frames)[0, 1:] > 0.9)
            starts.append(start)
    assert last["usage"]["input_tokens"] == done["prefilled_tokens"] + done["cached_tokens"] == prompt_tokens
    assert len(starts) > 15
    assert starts == sorted(set(starts))


def test_a_listener_who_stops_reading_stops_the_work_and_holds_up_nobody(server):
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with server.counting("voxtral") as done:
        body = BODY | {"input": BOOK[:100_000], "speed": 0.25, "sample_rate": 48000}
        connection.request("POST", "/v1/audio/speech", json.dumps(body))
        assert connection.getresponse().status == 200
        server.wait_until(lambda: all(server.is_idle() and not time.sleep(0.2) for _ in range(5)))
        LONG.check(server.client, "voxtral")
    connection.close()
    assert done["frames"] < 600  # of about 2,500; the kernel's buffers take the first few MB


def test_listeners_who_leave_are_forgotten(server):
    for seed in range(20):
        with server.http.stream(
            "POST", "/v1/audio/speech", json=BODY | {"input": BOOK[:5000], "seed": seed}
        ) as response:
            assert response.status_code == 200
    server.wait_until(server.is_idle)


def test_voices_and_models_are_listed_as_open_webui_reads_them(server):
    voices = server.http.get("/v1/audio/voices").json()["voices"]
    assert len(voices) == 20
    assert {"id": "fr_male", "name": "fr_male"} in voices
    assert server.http.get("/v1/audio/models").json() == {"models": [{"id": "voxtral"}]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"voice": "nobody"}, "ar_male, casual_female"),
        ({"voice": "../voice_embedding/ar_male"}, "there is none"),
        ({"voice": None}, "one is required"),
        ({"input": " \n"}, "nothing to say"),
        ({"input": "x" * 100_001}, "100000"),
        ({"ref_audio": data_url(b"x", "audio/wav")}, "no audio encoder"),
        ({"speed": 5}, "4"),
        ({"response_format": "ogg"}, "opus"),
        ({"cfg_alpha": "inf"}, "cfg_alpha"),
        ({"max_new_tokens": 0}, "1"),
        ({"model": "bagel"}, "cannot speak"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_a_400_that_says_why(server, fields, reason):
    response = speak(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
    assert reason in response.text


def test_a_model_that_speaks_does_not_chat(server):
    with pytest.raises(openai.BadRequestError, match="cannot chat"):
        server.client.chat.completions.create(model="voxtral", messages=[{"role": "user", "content": "Hi"}])
