"""A chat that speaks or is spoken to, and the captions of speech."""

import base64

import numpy as np
import openai
import pytest

from tests.support.audio import heard, spoken, wav_of, words_of
from tests.support.cases import events_of
from tests.support.chat import ask, text

QUESTION = "Tell me the capital of France."
ALOUD = {"modalities": ["text", "audio"], "temperature": 0}


@pytest.mark.parametrize("format", ["wav", "mp3"])
def test_an_answer_is_spoken_and_can_be_sent_back_by_its_id(defaults, format):
    audio = (
        ask(defaults, "gpt-audio", QUESTION, audio={"voice": "alloy", "format": format}, **ALOUD)
        .choices[0]
        .message.audio
    )
    assert audio.transcript == text(defaults, "chat", QUESTION, temperature=0)
    assert "paris" in words_of(heard(defaults, base64.b64decode(audio.data)))
    prompts = [
        ask(defaults, "chat", QUESTION, {"role": "assistant", **said}, "Why?", max_tokens=1, return_token_ids=True)
        for said in ({"audio": {"id": audio.id}}, {"content": audio.transcript})
    ]
    assert prompts[0].prompt_token_ids == prompts[1].prompt_token_ids


def test_speech_begins_while_the_answer_is_written_and_is_that_of_the_whole_answer(defaults):
    asked = ALOUD | {"audio": {"voice": "alloy", "format": "pcm16"}, "seed": 1, "max_tokens": 100, "min_tokens": 100}
    question = "Describe Paris in several short sentences."
    *chunks, last = ask(defaults, "chat", question, stream=True, stream_options={"include_usage": True}, **asked)
    parts = [chunk.choices[0].delta.to_dict().get("audio", {}) for chunk in chunks]
    first_sound = next(index for index, part in enumerate(parts) if "data" in part)
    assert any("transcript" in part for part in parts[first_sound:])
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 100)
    whole = ask(defaults, "chat", question, **asked).choices[0].message.audio
    assert "".join(part.get("transcript", "") for part in parts) == whole.transcript
    assert b"".join(base64.b64decode(part.get("data", "")) for part in parts) == base64.b64decode(whole.data)


def test_a_model_that_cannot_hear_reads_the_transcript(defaults):
    recording = wav_of(spoken(defaults, QUESTION))
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recording).decode(), "format": "wav"}}
    assert text(defaults, "chat", [part], temperature=0) == text(
        defaults, "chat", heard(defaults, recording), temperature=0
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "nobody"}}, "audio.voice"),
        ({"audio": {"speed": 9}}, "audio.speed"),
        ({"audio": {"format": "midi"}}, "audio"),
        ({"speech_model": "shapes"}, "speech_model"),
        ({"modalities": ["image", "audio"]}, "modalities"),
        ({"n": 2}, "n"),
    ],
    ids=str,
)
def test_bad_input_is_a_400_that_names_its_field(defaults, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(defaults, "chat", QUESTION, stream=True, **ALOUD | fields)
    assert caught.value.param == param


def test_a_listener_who_leaves_stops_the_writer_and_the_voice(defaults):
    endless = ALOUD | {"stream": True, "max_tokens": 4000, "ignore_eos": True}
    with defaults.counting("chat") as done, ask(defaults, "chat", "Tell a story.", **endless) as chunks:
        next(chunk for chunk in chunks if "data" in chunk.choices[0].delta.to_dict().get("audio", {}))
    assert done["generated_tokens"] < 1000


@pytest.mark.parametrize("speed", [1, 1.5])
def test_captions_say_when_each_word_of_the_input_is_spoken(defaults, speed):
    written = "# 🙂 News\n\nIt **cost** $12 in the [year](http://the.year) 1887. Elephants are *enormous* animals."
    body = {"input": written, "stream_format": "sse", "response_format": "pcm", "seed": 1, "speed": speed}
    *deltas, _ = events_of(defaults.http.post("/v1/audio/speech", json=body | {"sample_rate": 16000}).text)
    captions = [caption for delta in deltas for caption in delta["captions"]]
    assert (
        " ".join(one["text"] for one in captions)
        == "🙂 News It cost $12 in the year 1887. Elephants are enormous animals."
    )
    assert all(one["text"] == written[one["start_character"] : one["end_character"]] for one in captions)
    times = [one[end] for one in captions for end in ("start", "end")]
    assert times == sorted(times)
    samples = np.frombuffer(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), "<i2")
    last_two = samples[int(16000 * captions[-2]["start"]) : int(16000 * captions[-1]["end"])]
    assert words_of(heard(defaults, wav_of(np.pad(last_two, 4000)))) == ["enormous", "animals"]
