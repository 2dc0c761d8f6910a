"""Sends reference cases through the `openai` client, and compares the answers with the model authors'."""

import base64
import io
import json
import random
import re
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.servers import REFERENCE

LARGEST_PIXEL_ERROR, MEAN_PIXEL_ERROR, LARGEST_SAMPLE_ERROR = 1, 0.05, 3


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def events_of(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: ")]


def sound_of(text):
    *deltas, done = events_of(text)
    assert done["type"] == "speech.audio.done", done
    return b"".join(base64.b64decode(delta["audio"]) for delta in deltas)


def read_wav(content):
    with wave.open(io.BytesIO(content)) as audio:
        assert (audio.getframerate(), audio.getnchannels(), audio.getsampwidth()) == (24000, 1, 2)
        return audio.readframes(audio.getnframes())


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def noise_png(seed, height=64, width=64):
    return png(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def open_image(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])))


def pixel_errors(first, second):
    first, second = (np.asarray(open_image(image).convert("RGB"), int) for image in (first, second))
    assert first.shape == second.shape
    return np.abs(first - second)


def assert_same_image(first, second):
    errors = pixel_errors(first, second)
    assert errors.max() <= LARGEST_PIXEL_ERROR
    assert errors.mean() <= MEAN_PIXEL_ERROR


def assert_same_sound(first, second):
    heard, expected = (np.frombuffer(pcm, "<i2").astype(int) for pcm in (first, second))
    assert len(heard) == len(expected)
    assert np.abs(heard - expected).max() <= LARGEST_SAMPLE_ERROR


@dataclass
class Answer:
    text: str = ""
    thought: str = ""
    images: list = field(default_factory=list)
    prompt_tokens: int | None = None
    finish_reason: str | None = None


@dataclass(frozen=True)
class Case:
    path: Path

    def __str__(self):
        return self.path.stem

    @property
    def content(self):
        def inline(match):
            return json.dumps(data_url(self.file(match[1])))

        return json.loads(re.sub(r'"file:([^"]+)"', inline, self.path.read_text()))

    def ask(self, client, model, stream=False):
        case = self.content
        return (self._chat if case["route"] == "/v1/chat/completions" else self._images)(client, model, case, stream)

    def check(self, client, model, stream=False):
        case = self.content
        if case["route"] == "/v1/audio/speech":
            return self._check_speech(client, model, case, stream)
        answer, expected = self.ask(client, model, stream), case["expect"]
        for name in expected.keys() & {"prompt_tokens", "finish_reason"}:
            assert getattr(answer, name) == expected[name], self
        if "image" not in expected:
            thinks = case["body"].get("chat_template_kwargs", {}).get("enable_thinking")
            assert (answer.thought if thinks else answer.text) == expected["text"], self
            return
        assert answer.thought == expected.get("text", ""), self
        for image, name in zip(answer.images, expected.get("images", [expected["image"]]), strict=True):
            assert_same_image(image, data_url(self.file(name)))

    def _check_speech(self, client, model, case, stream):
        body = case["body"] | ({"stream_format": "sse", "response_format": "pcm"} if stream else {})
        reply = client.audio.speech.create(
            model=model, input=body.pop("input"), voice=body.pop("voice", None), extra_body=body
        )
        self.check_sound(sound_of(reply.text) if stream else read_wav(reply.content))

    def check_sound(self, pcm):
        assert_same_sound(pcm, read_wav(self.file(self.content["expect"]["audio"])))

    def file(self, name):
        return (self.path.parent / name).read_bytes()

    def _chat(self, client, model, case, stream):
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        body = case["body"]
        reply = client.chat.completions.create(model=model, messages=body.pop("messages"), extra_body=body, **options)
        answer = Answer()
        for chunk in reply if stream else [reply]:
            answer.prompt_tokens = chunk.usage.prompt_tokens if chunk.usage else answer.prompt_tokens
            for choice in chunk.choices:
                message = (choice.delta if stream else choice.message).model_dump()
                answer.text += message["content"] or ""
                answer.thought += message.get("reasoning") or ""
                answer.images += [image["image_url"]["url"] for image in message.get("images", ())]
                answer.finish_reason = choice.finish_reason or answer.finish_reason
        return answer

    def _images(self, client, model, case, stream):
        body, call = case["body"], client.images.generate
        options = {"model": model, "prompt": body.pop("prompt"), "extra_body": body}
        if "files" in case:
            call, options["image"] = client.images.edit, [(name, self.file(name)) for name in case["files"]["image"]]
        if stream and body.get("n", 1) == 1:
            preview, final = call(**options, stream=True, partial_images=1)
            assert (preview.type.split(".")[1], final.type.split(".")[1]) == ("partial_image", "completed")
            return Answer(images=[final.b64_json], thought=getattr(final, "revised_prompt", ""))
        data = call(**options).data
        return Answer(images=[image.b64_json for image in data], thought=data[0].revised_prompt or "")


def cases_of(family):
    cases = [Case(path) for path in sorted((REFERENCE / family / "cases").glob("*.json"))]
    assert cases
    return cases


def case_of(family, name):
    return Case(REFERENCE / family / "cases" / f"{name}.json")


def check_together(cases, client, model):
    """Each case twice, whole and streamed, among all the others."""
    mixed = random.Random(0).sample([(case, stream) for case in cases for stream in (False, True)], 2 * len(cases))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda pair: pair[0].check(client, model, pair[1]), mixed))
