"""Programs written for vLLM-Omni."""

from dataclasses import replace

import httpx
import pytest

from baton.cluster.deployed import DeployedModel
from baton.config import ModelConfig
from baton.errors import BadRequest
from tests.support.cases import assert_same_image, data_url, events_of, noise_png
from tests.support.chat import ask, picture, user
from tests.support.gateways import CHAT, SPEAK, get, post, scripted_app

OMNI = {"dialect": "vllm-omni"}
SMALL = {"size": "16x16", "num_inference_steps": 2, "seed": 1}
EDIT, THINKING = "/v1/images/edits", {"think": True, "max_think_tokens": 4}


def gateway_with(name="bagel", **settings):
    """A gateway in which one model has these keys, and whose stages fail with the name of what they were asked."""

    async def script(method, *_, **__):
        raise BadRequest(method)
        yield

    app = scripted_app(script)
    model = app.state.catalog.named(name)
    changed = DeployedModel.starting(ModelConfig(source=name, **settings), model.family)
    app.state.catalog.update(replace(changed, clients=model.clients))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


@pytest.mark.parametrize(
    ("settings", "fields", "asked", "code"),
    [
        ({}, {}, "chat", None),
        *(({}, {"extra_body": {name: 16}}, "draw", None) for name in ("height", "width", "num_inference_steps")),
        ({}, {"height": 16, "modalities": ["text"]}, "chat", None),
        ({}, {"height": 16, "model": "minicpm"}, "chat", None),
        (OMNI, {}, "draw", 400),
        (OMNI, {"modalities": ["text"]}, "chat", 400),
        (OMNI, {"model": "minicpm"}, "chat", None),
        ({"aliases": {"old": OMNI}}, {"model": "old"}, "draw", 400),
        ({"aliases": {"old": OMNI}}, {"model": "bagel"}, "chat", None),
    ],
)
def test_what_a_chat_means_and_the_code_of_its_error(settings, fields, asked, code):
    error = post(gateway_with(**settings), CHAT, {"messages": [user("a")], **fields}).json()["error"]
    assert (error["message"], error["code"]) == (asked, code)


def test_voices_are_listed_as_names():
    client = gateway_with("voxtral", aliases={"old": OMNI})
    old, usual = (get(client, f"/v1/audio/voices?model={name}").json()["voices"] for name in ("old", "voxtral"))
    assert old == [voice["id"] for voice in usual] != []


def test_a_chats_picture_is_its_content_and_is_the_usual_picture(server):
    source = picture(noise_png(1))
    usual = ask(server, "bagel", [source, {"type": "text", "text": "a"}], **SMALL, **THINKING).choices[0].message
    marked = [{"type": "text", "text": "<|im_start|>a<|im_end|>"}, source]
    answer = server.http.post(
        CHAT, json={"model": "bagel", "messages": [user(marked)]} | SMALL | THINKING | OMNI
    ).json()
    [image], thought = (choice["message"]["content"] for choice in answer["choices"])
    assert_same_image(image["image_url"]["url"], usual.images[0]["image_url"]["url"])
    assert (thought, "denoise_ms" in answer["metrics"]) == (usual.reasoning, True)


def test_an_edit_takes_a_url_and_streams_in_its_own_format(server):
    body = {"model": "bagel", "prompt": "a", "url": data_url(noise_png(1))} | SMALL | THINKING | OMNI
    whole = server.http.post(EDIT, json=body).json()
    stream = server.http.post(EDIT, json=body | {"stream": True}).text
    *thoughts, image = events_of(stream.removesuffix("data: [DONE]\n\n"))
    assert "".join(one["delta"] for one in thoughts) == whole["cot_output"]
    assert (image["object"], image["type"]) == ("image.edit.chunk", "image")
    assert_same_image(image["data"][0]["b64_json"], whole["data"][0]["b64_json"])


def test_speech_is_wav_by_default(server):
    response = server.http.post(SPEAK, json={"input": "a", "voice": "alloy", "max_new_tokens": 1} | OMNI)
    assert response.content.startswith(b"RIFF")
