"""Qwen3-TTS through a real server, against the `qwen-tts` package. A wrong code would change the sound entirely."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.models.qwen_tts.cases import CASES, CLIP, GREEDY, assert_sounds_as, copy_as
from tests.support.cases import assert_same_sound, data_url, sound_of
from tests.support.servers import running, write_config

pytestmark = pytest.mark.slow

# Prompts are prefilled in pieces, and the cache holds only two of them.
TIGHT = {"max_num_batched_tokens": 24, "max_num_seqs": 8, "num_gpu_blocks_override": 9, "max_model_len": 128}


@pytest.fixture(scope="module")
def speaking(tmp_path_factory):
    root = tmp_path_factory.mktemp("speaking")
    base, *others = (
        {"name": kind, "source": str(copy_as(kind, root / kind))} for kind in ("base", "custom_voice", "voice_design")
    )
    base["voices"] = {"Mine": {"clip": str(CLIP), "text": CASES["cloned"]["request"]["ref_text"]}, "bare": str(CLIP)}
    base["stages"] = {"ar": {"engine": TIGHT}}
    with running("--config", write_config(root, base, *others)) as server:
        yield server


def speak(server, name, stream=False, **changes):
    case = CASES[name]
    body = case["request"] | GREEDY | ({"ref_audio": data_url(CLIP.read_bytes())} if case["type"] == "base" else {})
    body = {"voice": "alloy"} | body | changes
    reply = server.client.audio.speech.create(
        model=case["type"],
        input=body.pop("input"),
        voice=body.pop("voice"),
        response_format="pcm",
        stream_format="sse" if stream else "audio",
        extra_body=body,
    )
    return sound_of(reply.text) if stream else reply.content


@pytest.mark.parametrize("name", CASES)
def test_a_case_alone_whole_and_streamed(speaking, name):
    assert_sounds_as(name, speak(speaking, name))
    assert_sounds_as(name, speak(speaking, name, stream=True))


def test_cases_give_the_same_in_a_batch_and_after_preemption(speaking):
    names = [*CASES] * 4
    with speaking.counting("base") as done, ThreadPoolExecutor(16) as pool:
        for name, pcm in zip(names, pool.map(lambda name: speak(speaking, name), names), strict=True):
            assert_sounds_as(name, pcm)
    assert done["preemptions"] > 0


def test_sampled_speech_depends_on_its_seed_alone(speaking):
    def sampled(seed):
        return speak(speaking, "plain", do_sample=None, subtalker_dosample=None, seed=seed, max_new_tokens=12)

    with ThreadPoolExecutor() as pool:
        together = list(pool.map(sampled, range(4)))
    assert len(set(together)) == 4
    assert_same_sound(sampled(2), together[2])


def test_a_user_s_own_voices_are_listed_and_sound_as_their_clips_do(speaking):
    listed = speaking.http.get("/v1/audio/voices", params={"model": "base"}).json()["voices"]
    assert [voice["name"] for voice in listed] == ["mine", "bare"]
    assert_sounds_as("cloned", speak(speaking, "cloned", voice="Mine", ref_audio=None, ref_text=None))
    assert_sounds_as("vector_only", speak(speaking, "vector_only", voice="bare", ref_audio=None))


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("plain", {"language": "Welsh"}, "language"),
        ("plain", {"voice": "nobody"}, "serena, ryan, eric"),
        ("plain", {"ref_audio": data_url(CLIP.read_bytes())}, "cannot clone"),
        ("plain", {"top_k": "many"}, "top_k"),
        ("cloned", {"input": "long " * 30, "non_streaming_mode": True}, "context"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(speaking, name, changes, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        speak(speaking, name, **changes)
