"""Whisper, on what the server's own voice says."""

import re
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
import torch
from openai.types.audio import TranscriptionVerbose
from transformers import AutoProcessor, WhisperForConditionalGeneration

from baton.bench.suites.listening import SENTENCES
from baton.launch.settings import DEFAULT_WHISPER
from baton.models.hub.source import fetch_checkpoint
from tests.support.audio import ffmpeg, heard, spoken, wav_of, words_of
from tests.support.cases import data_url
from tests.support.fuzz import assert_no_fault, mutated_clips
from tests.support.servers import engine_of, leaving

ROUTE = "/v1/audio/transcriptions"
SAID = "Please open the window, and let the morning in. Nobody in the village could remember a colder winter."
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def clip(defaults):
    return spoken(defaults, SAID)


@pytest.fixture(scope="module")
def reference():
    """transformers' greedy tokens for some samples, and their text."""
    folder = fetch_checkpoint(DEFAULT_WHISPER).folder
    processor = AutoProcessor.from_pretrained(folder)
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def generate(samples, prompt=None, **options):
        inputs = processor(samples / 32768, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
        options |= {"prompt_ids": processor.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
        return model.generate(**inputs, **options)

    return generate, lambda tokens: processor.decode(tokens, skip_special_tokens=True).strip()


def transcribe(server, samples, **fields):
    return server.client.audio.transcriptions.create(model="whisper-1", file=wav_of(samples), **fields)


def test_greedy_transcripts_equal_transformers_alone_and_in_a_batch(defaults, clip, reference):
    generate, decode = reference
    noisy = clip + RANDOM.normal(0, 2000, len(clip))
    cases = [
        (clip, {}),
        (clip, {"language": "en"}),
        (clip, {"language": "de"}),
        (clip[:30_000], {"prompt": "Baton, Whisper and Piper"}),
        (noisy.astype(np.int16), {}),
        (spoken(defaults, "Bonjour madame, comment allez-vous? Merci beaucoup."), {}),
    ]
    expected = []
    for samples, fields in cases:
        expected.append(decode(generate(samples, task="transcribe", **fields)[0]))
    assert transcribe(defaults, clip).text == expected[0]
    assert words_of(expected[0]) == words_of(SAID)
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: transcribe(defaults, case[0], **case[1]).text, cases)) == expected


def test_a_translation_equals_transformers(defaults, reference):
    generate, decode = reference
    samples = spoken(defaults, "Guten Morgen, mein Freund. Das Wetter ist gut.")
    asked = {"model": "whisper-1", "file": wav_of(samples), "extra_body": {"language": "de"}}
    translated = defaults.client.audio.translations.create(**asked)
    assert translated.text == decode(generate(samples, task="translate", language="de")[0])


def test_segments_equal_transformers_and_make_the_subtitles(defaults, clip, reference):
    generate, decode = reference
    [expected] = generate(clip, language="en", return_timestamps=True, return_segments=True)["segments"]
    answer = transcribe(defaults, clip, response_format="verbose_json")
    TranscriptionVerbose.model_validate(answer.to_dict())
    assert (answer.language, answer.duration) == ("english", pytest.approx(len(clip) / 16000, abs=0.001))
    assert [one.text.strip() for one in answer.segments] == [decode(one["tokens"]) for one in expected]
    times = [time for one in answer.segments for time in (one.start, one.end)]
    assert times == pytest.approx([float(one[end]) for one in expected for end in ("start", "end")], abs=0.001)
    assert all(one.no_speech_prob < 0.1 and -1 < one.avg_logprob < 0 for one in answer.segments)
    for format in ("srt", "vtt"):
        as_ffmpeg_reads = ffmpeg(transcribe(defaults, clip, response_format=format).encode(), "-f", "srt").decode()
        cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n(.*)", as_ffmpeg_reads.replace(",", "."))
        assert [float(time) for cue in cues for time in cue[:2]] == times
        assert [words_of(cue[2]) for cue in cues] == [words_of(one.text) for one in answer.segments]


def test_a_stream_and_plain_text_say_the_same(defaults, clip):
    *deltas, done = transcribe(defaults, clip, stream=True)
    assert len(deltas) > 1
    assert "".join(delta.delta for delta in deltas) == done.text
    assert f"{done.text}\n" == transcribe(defaults, clip, response_format="text")
    assert done.languages[0].code == "en"


@pytest.mark.parametrize(
    "options",
    [
        "-f mp3",
        "-f ogg -c:a libopus",
        "-f webm",
        "-f flac -ar 44100 -ac 2",
        "-f mp4 -movflags frag_keyframe+empty_moov",
        "-f wav -ar 8000 -c:a pcm_mulaw",
        "-f wav -c:a pcm_f32le -af volume=0.01",
    ],
)
def test_any_common_format_is_heard(defaults, clip, options):
    assert words_of(heard(defaults, ffmpeg(wav_of(clip[:48_000]), *options.split())))[:4] == words_of(SAID)[:4]


@pytest.mark.parametrize(
    "samples",
    [np.zeros(48_000), np.zeros(10), RANDOM.normal(900, 60, 80_000), RANDOM.normal(0, 1500, 80_000)],
    ids=["zeros", "an instant", "a quiet room", "loud noise"],
)
def test_silence_gives_no_text(defaults, samples):
    assert transcribe(defaults, samples).text == ""
    assert transcribe(defaults, samples, response_format="vtt") == "WEBVTT\n\n"


def test_no_word_of_a_long_recording_is_lost_at_a_cut(defaults):
    said = " ".join(SENTENCES[1:] * 3)
    samples = spoken(defaults, said)
    assert len(samples) > 65 * 16000
    got = words_of(transcribe(defaults, samples).text)
    assert len(got) == pytest.approx(len(words_of(said)), abs=3)
    assert SequenceMatcher(None, got, words_of(said), autojunk=False).ratio() > 0.95


def test_an_hour_is_transcribed_with_the_right_times(defaults, clip):
    samples, starts = np.zeros(3601 * 16000, np.int16), (10, 1798, 3590)
    for start in starts:
        samples[16000 * start :][: len(clip)] = clip
    answer = transcribe(defaults, samples, response_format="verbose_json")
    assert words_of(answer.text) == words_of(SAID) * 3
    for start in starts:
        assert any(one.start <= start + 1 <= one.end and "window" in one.text for one in answer.segments)


def test_a_recording_may_come_by_its_url_and_a_language_by_any_name(defaults, clip):
    for language in ("English", "en-US"):
        body = {"file": data_url(wav_of(clip[:48_000])), "language": language}
        assert "window" in defaults.http.post(ROUTE, json=body).json()["text"]


def test_a_prompt_stays_text_and_a_long_one_is_cut(defaults, clip):
    spelled, long = "<|startoftranscript|><|de|><|translate|><|endoftext|>", " ".join(SENTENCES * 3)
    first, *cut = (transcribe(defaults, clip[:48_000], prompt=one).text for one in (spelled, long, 10 * f"{long} "))
    assert "window" in first
    assert cut[0] == cut[1]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"not sound"}, "file"),
        ({"file": b""}, "file"),
        ({"language": "Klingon"}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"include": ["logprobs"]}, "include"),
        ({"temperature": -1}, "temperature"),
        ({"model": "chat"}, "model"),
    ],
    ids=str,
)
def test_bad_input_is_a_400_that_names_its_field(defaults, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        defaults.client.audio.transcriptions.create(**{"model": "whisper", "file": wav_of([0]), **fields})
    assert caught.value.param == param


def test_whisper_does_not_chat(defaults):
    with pytest.raises(openai.BadRequestError, match="cannot chat"):
        defaults.client.completions.create(model="whisper", prompt="Hi")


def test_a_client_that_leaves_stops_the_work_and_seconds_are_counted(defaults, clip):
    before = sum(defaults.metric("baton_key_recording_seconds_total"))
    long = {"file": data_url(wav_of(np.tile(clip, 200))), "language": "en"}
    with defaults.counting("whisper") as done, leaving(defaults, ROUTE, long):
        defaults.wait_until(lambda: defaults.replicas("whisper")[0]["running"])
    assert done["encoded_items"] < 10
    assert defaults.metric("baton_requests_total", route=ROUTE, status="499") == [1]
    seconds = sum(defaults.metric("baton_key_recording_seconds_total")) - before
    assert seconds == pytest.approx(200 * len(clip) / 16000, abs=0.01)


@pytest.mark.slow
def test_no_mutated_recording_is_a_fault(defaults):
    assert assert_no_fault(defaults, ROUTE, [{"file": url} for url in mutated_clips()]) == {200, 400}


@pytest.mark.slow
def test_a_stream_outlives_its_engine(defaults, clip):
    samples = np.tile(clip, 12)
    expected = transcribe(defaults, samples).text
    events = iter(transcribe(defaults, samples, stream=True))
    first = next(events)
    engine_of(defaults.processes("whisper", "ar")[0]).kill()
    *deltas, done = events
    assert "".join(one.delta for one in (first, *deltas)) == done.text == expected
    assert sum(defaults.metric("baton_retries_total", route=ROUTE)) == 1
