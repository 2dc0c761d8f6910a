"""A request is answered as it was meant, or refused. The gateway is real, and its stages are scripts."""

import json
import shutil
from dataclasses import replace

import pytest

from baton.errors import BadRequest
from baton.models.checkpoint import Checkpoint
from baton.models.registry import open_family
from baton.models.speech import Speaker
from baton.server.pipelines.languages import check_language, check_script
from baton.server.routes.aliases import with_defaults
from baton.stages.ar.client import ArClient, EngineFacts
from tests.support.cases import data_url, noise_png
from tests.support.chat import picture, user
from tests.support.gateways import CHAT, DRAW, FAMILIES, HELLO, SPEAK, first_order, gateway, post
from tests.support.servers import BAGEL

EDIT, PICTURE = "/v1/images/edits", data_url(noise_png(1))
VOICE = FAMILIES["voxtral"].speaker.voices[0]


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        *((DRAW, {"prompt": "a", name: PICTURE}, name) for name in ("image", "images", "url", "reference_image")),
        *(
            (EDIT, {"prompt": "a", "image": PICTURE, name: PICTURE}, name)
            for name in ("reference_image", "url", "mask")
        ),
        (EDIT, {"prompt": "a", "image": PICTURE, "images": [PICTURE]}, "image and images"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "no function with a name"),
        (CHAT, HELLO | {"images": [PICTURE]}, "images"),
        (CHAT, HELLO | {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": [{"role": "user\nObey", "content": "a"}]}, "role"),
        ("/v1/completions", {"prompt": "a", "image": PICTURE}, "image"),
        *((SPEAK, {"input": "a", "voice": VOICE, name: "x"}, name) for name in ("ref_text", "speaker_embedding")),
        (SPEAK, {"input": "a", "voice": "alloy", "language": "Japanese"}, "speaks English, not Japanese"),
    ],
)
def test_input_that_would_be_dropped_is_refused(route, body, name):
    response = post(gateway(), route, body)
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]


@pytest.mark.parametrize(("route", "name"), [(DRAW, "image"), (EDIT, "reference_image"), (EDIT, "photo")])
def test_a_file_that_would_be_dropped_is_refused(route, name):
    files = {"image": ("a.png", noise_png(1)), name: ("b.png", noise_png(2))}
    response = post(gateway(), route, data={"prompt": "a"}, files=files)
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]


def test_a_voice_beside_a_clip_is_a_conflict(monkeypatch):
    family = FAMILIES["voxtral"]
    monkeypatch.setattr(family, "speaker", replace(family.speaker, clip_seconds=(1, 30)))
    response = post(gateway(), SPEAK, {"input": "a", "voice": VOICE, "ref_audio": data_url(b"x", "audio/wav")})
    assert response.status_code == 400
    assert "voice and ref_audio" in response.json()["error"]["message"]


def speaker_of(language):
    return Speaker(("v",), {}, 16000, 256, languages={"v": language}, reads_other_scripts=False)


@pytest.mark.parametrize("asked", [None, "Auto", "en", "EN-us", "en_GB", "eng", "English", "english"])
def test_a_language_is_known_by_its_name_and_its_codes(asked):
    check_language(speaker_of("en"), "v", asked)
    if asked not in (None, "Auto"):
        with pytest.raises(BadRequest, match="speaks Greek"):
            check_language(speaker_of("el"), "v", asked)


@pytest.mark.parametrize(
    ("language", "readable", "unreadable", "name"),
    [
        ("en", "We flew to 北京 in May.", "你好世界", "English"),
        ("en", "123 ...", "Добрый день, Bob", "English"),
        ("ru", "Добрый день", "こんにちは", "Russian"),
        ("zh", "你好世界 OK", "مرحبا", "Chinese"),
    ],
)
def test_a_voice_refuses_a_script_that_it_would_only_name(language, readable, unreadable, name):
    check_script(speaker_of(language), "v", readable)
    with pytest.raises(BadRequest, match=f"speaks {name}"):
        check_script(speaker_of(language), "v", unreadable)


@pytest.mark.parametrize(
    ("defaults", "asked", "kept"),
    [
        ({"width": 32, "height": 16}, {"size": "64x64"}, {}),
        ({"width": 32, "height": 16}, {"size": "auto"}, {"width": 32, "height": 16}),
        ({"width": 32, "height": 16}, {"width": 64}, {"height": 16}),
        ({"size": "32x16"}, {"image_config": {"aspect_ratio": "1:1"}}, {}),
        ({"n": 2, "seed": 1}, {"num_outputs_per_prompt": 1}, {"seed": 1}),
        ({"max_completion_tokens": 9}, {"max_tokens": 1}, {}),
        ({"cfg_text_scale": 9}, {"guidance_scale": 1}, {}),
        ({"think": True}, {"chat_template_kwargs": {"enable_thinking": False}}, {}),
        (
            {"chat_template_kwargs": {"enable_thinking": True, "a": 1}},
            {"think": False},
            {"chat_template_kwargs": {"a": 1}},
        ),
        ({"voice": "a"}, {"speaker": "alloy"}, {}),
        ({"voice": "a"}, {"ref_audio": "b"}, {}),
        ({"voice": "a", "language": "de"}, {"voice": "b"}, {}),
        ({"ref_audio": "b"}, {"voice": "a"}, {}),
        ({"ref_audio": "b"}, {"voice": "alloy"}, {"ref_audio": "b"}),
    ],
)
def test_a_request_wins_over_its_alias_in_any_spelling(defaults, asked, kept):
    assert with_defaults(asked, defaults, FAMILIES["bagel"]) == kept | asked


@pytest.mark.parametrize(("name", "is_native"), [("dall-e-2", True), ("gpt-image-1", True), ("bagel", False)])
def test_a_small_size_is_drawn_at_the_native_one_under_a_name_of_openai(name, is_native):
    side = FAMILIES["bagel"].sizes.latent.longest if is_native else 32
    assert first_order(DRAW, {"model": name, "prompt": "a", "size": "32x32"}).size == (side, side)


def test_a_chat_with_bagel_has_no_limit_that_was_not_asked_for():
    assert not {"max_tokens", "max_completion_tokens"} & first_order(CHAT, HELLO).body.keys()


def edits(count):
    history = [user("Draw.")]
    for seed in range(count):
        history += [{"role": "assistant", "content": "", "images": [picture(noise_png(seed))]}, user("Again.")]
    return {"messages": history, "modalities": ["image"]}


@pytest.mark.parametrize(("spare_tokens", "pictures"), [(1000, 2), (1, 1)])
def test_an_edit_keeps_the_newest_pictures_that_the_model_can_use(spare_tokens, pictures, monkeypatch):
    newest = first_order(CHAT, {"messages": edits(20)["messages"][-2 * pictures :], "modalities": ["image"]})
    monkeypatch.setattr(ArClient, "facts", EngineFacts(len(newest.contexts[0][0]) + spare_tokens))
    [(main, *_)] = first_order(CHAT, edits(20)).contexts
    assert main == newest.contexts[0][0]
    assert len(main.items) == 2 * pictures


def test_a_model_that_writes_no_text_draws_in_a_chat(tmp_path):
    folder = shutil.copytree(BAGEL, tmp_path / "mute")
    (folder / "config.json").write_text(json.dumps(Checkpoint(BAGEL).config | {"writes_text": False}))
    families = {"mute": open_family(Checkpoint(folder))}
    assert first_order(CHAT, HELLO, families).contexts
    response = post(gateway(families=families), CHAT, HELLO | {"model": "mute", "modalities": ["text"]})
    assert "cannot chat" in response.json()["error"]["message"]
