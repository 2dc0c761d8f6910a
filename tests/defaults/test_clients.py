"""LiteLLM itself, and the requests of Open WebUI at its default settings."""

import io
import os

import httpx
import pytest

from tests.support.audio import samples_of
from tests.support.cases import events_of, noise_png, open_image
from tests.support.chat import picture, user

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches a price list when it is imported


@pytest.fixture(params=["openai", "hosted_vllm"])
def through(request, defaults):
    import litellm

    def call(function, model, **fields):
        return getattr(litellm, function)(
            model=f"{request.param}/{model}", api_base=f"{defaults.url}/v1", api_key="none", **fields
        )

    return call


def test_litellm_chats_and_completes(through):
    request = {"messages": [user("What is the capital of France?")], "temperature": 0, "max_tokens": 6}
    whole = through("completion", "chat", **request).choices[0].message.content
    assert "Paris" in whole
    chunks = through("completion", "chat", **request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert through("text_completion", "chat", prompt="One, two,", max_tokens=2).choices[0].text


def test_litellm_draws_in_a_chat(through):
    messages = [user([picture(noise_png(1)), {"type": "text", "text": "make it green"}])]
    [image] = through("completion", "shapes", messages=messages, modalities=["image", "text"]).choices[0].message.images
    assert open_image(image["image_url"]["url"]).size == (64, 64)


def test_litellm_draws_and_edits(through):
    drawn = through("image_generation", "shapes", prompt="a red circle")
    edited = through("image_edit", "shapes", prompt="make it green", image=io.BytesIO(noise_png(1, 128, 128)))
    assert [open_image(reply.data[0].b64_json).size for reply in (drawn, edited)] == [(128, 128)] * 2


def test_litellm_speaks(defaults):
    import litellm

    sound = litellm.speech(
        model="openai/speech", api_base=f"{defaults.url}/v1", api_key="none", voice="alloy", input="Hi."
    )
    assert samples_of(sound.content, "mp3").std() > 100


def test_open_webui_at_its_defaults(defaults):
    with httpx.Client(base_url=f"{defaults.url}/v1", headers={"authorization": "Bearer"}, timeout=300) as http:
        assert http.get("/audio/models").json() == {"models": [{"id": "speech"}]}
        assert http.get("/audio/voices").json() == {"voices": [{"id": "ljspeech", "name": "ljspeech"}]}
        first = http.get("/models").json()["data"][0]["id"]
        chat = {"model": first, "messages": [user("What is the capital of France?")], "stream": True}
        stream = http.post("/chat/completions", json=chat).text.removesuffix("data: [DONE]\n\n")
        assert events_of(stream)[-1]["choices"][0]["finish_reason"] == "stop"

        fields = {"model": "dall-e-2", "prompt": "a red circle", "response_format": "b64_json"}
        drawn = http.post("/images/generations", json=fields | {"n": 1, "size": "512x512"})
        edited = http.post(
            "/images/edits", data=fields, files={"image": ("a.png", noise_png(1, 512, 512), "image/png")}
        )
        for [image] in (drawn.json()["data"], edited.json()["data"]):
            assert "url" not in image
            assert open_image(image["b64_json"]).size == (128, 128)

        sound = http.post("/audio/speech", json={"model": "tts-1", "input": "Hello.", "voice": "alloy"})
        assert sound.headers["content-type"] == "audio/mpeg"
        assert samples_of(sound.content, "mp3").std() > 100
