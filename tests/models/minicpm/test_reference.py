"""MiniCPM-V gives its authors' answers, and refuses what would harm its engine."""

import io
import json

import numpy as np
import openai
import pytest
from PIL import Image

from tests.support.cases import cases_of, check_together, noise_png
from tests.support.chat import ask, picture, stream_beside, text, video
from tests.support.videos import encode, numbered

CASES = cases_of("minicpm_v")
GREEDY = {"temperature": 0, "max_tokens": 8}
UNSLICED = GREEDY | {"mm_processor_kwargs": {"max_slice_nums": 1}}


def spelled(words):
    return {"type": "text", "text": words}


def truncated_jpeg():
    Image.open(io.BytesIO(noise_png(1))).save(buffer := io.BytesIO(), "jpeg")
    return buffer.getvalue()[:1500]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_alone(server, case, stream):
    case.check(server.client, "minicpm", stream)


def test_all_cases_together_on_prefix_hits(server):
    with server.counting("minicpm") as done:
        check_together(CASES, server.client, "minicpm")
    assert done["cached_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_is_split_from_the_answer(server, stream):
    forced = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 4}
    reply = ask(server, "minicpm", "Name a bird.", temperature=0, max_tokens=12, stream=stream, **forced)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    thought, answer = ("".join(getattr(part, name, "") or "" for part in parts) for name in ("reasoning", "content"))
    assert thought
    assert answer
    assert "think>" not in thought + answer


def test_a_schema_is_obeyed(server):
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    assert json.loads(text(server, "minicpm", "Well?", response_format=format, temperature=0)) in ("yes", "no")


def test_a_turned_video_gives_what_an_upright_one_does(server):
    frames = np.random.default_rng(0).integers(0, 256, (2, 32, 64, 3), np.uint8)
    sideways = np.rot90(frames, 1, (1, 2))
    upright, turned, unmarked = (
        text(server, "minicpm", [video(encode(pixels, "mov", 1, rotation=rotation, codec="png"))], **UNSLICED)
        for pixels, rotation in ((frames, 0), (sideways, -90), (sideways, 0))
    )
    assert upright == turned != unmarked


def test_a_long_video_shows_128_frames(server):
    one, two, many = (
        ask(server, "minicpm", [video(encode(numbered(count), rate=1))], max_tokens=1).usage.prompt_tokens
        for count in (1, 2, 600)
    )
    assert many == one + 127 * (two - one)


def test_a_picture_of_a_refused_request_works_in_the_next(server):
    for seed, refused in enumerate(({"max_tokens": 10**6}, {"temperature": -1}, {"logit_bias": {"99999": 1}}), 70):
        with pytest.raises(openai.BadRequestError):
            ask(server, "minicpm", [picture(noise_png(seed))], **refused)
        assert ask(server, "minicpm", [picture(noise_png(seed))], max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("content", "options", "reason"),
    [
        ([picture(noise_png(1, 1, 4000))], {}, "aspect ratio"),
        ([picture(truncated_jpeg())], {}, "damaged"),
        ([video(encode(numbered(0)))], {}, "no frames"),
        (
            [video(encode(numbered(40, 720, 1280), rate=1, preset="ultrafast"))],
            {"max_slice_nums": 9},
            "one video needs",
        ),
        ("7" * 270_000, {}, "maximum context length"),
        ([picture(noise_png(1))] * 17, {}, "at most 16"),
        ([picture(noise_png(1))], {"slice_mode": False}, "slice_mode"),
        ([picture(noise_png(1))], {"images_kwargs": {"scale_resolution": 224}}, "scale_resolution"),
        ([picture(noise_png(1))], {"downsample_mode": "8x"}, "downsample_mode"),
        ([picture(noise_png(1))], {"max_slice_nums": 0}, "max_slice_nums"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_says_why_and_harms_no_stream(server, content, options, reason):
    with stream_beside(server, "minicpm"), pytest.raises(openai.BadRequestError, match=reason):
        ask(server, "minicpm", content, mm_processor_kwargs=options, **GREEDY)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "height", "width"), [(30, 1080, 1920), (60, 2160, 3840)])
def test_a_large_video_gets_fewer_slices_and_an_answer(server, seconds, height, width):
    frames = np.broadcast_to(np.uint8(128), (seconds, height, width, 3))
    usage = ask(server, "minicpm", [video(encode(frames, rate=1, preset="ultrafast"))], max_tokens=1).usage
    assert 50 * seconds < usage.prompt_tokens < 12_000
