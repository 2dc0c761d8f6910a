"""When a session answers. Its stages are scripts, and its detector takes any sound for speech."""

import asyncio
import base64
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.testclient import TestClient

from baton.models.hub.source import fetch_checkpoint
from baton.models.registry import open_family
from baton.models.transcription import Heard
from baton.server.media import voice
from tests.support.cases import data_url, noise_png
from tests.support.gateways import FAMILIES, scripted_app

TURN = base64.b64encode(np.pad(8000 * np.sin(np.arange(12_000)), (0, 24_000)).astype("<i2").tobytes()).decode()


class Stages:
    def __init__(self, *transcripts):
        self.transcripts, self.histories = list(transcripts), []
        self.may_hear, self.may_write = threading.Event(), threading.Event()

    async def __call__(self, method, order, *_, **__):
        if method == "chat":
            self.histories.append([str(message["content"]) for message in order.body["messages"]])
        await until(self.may_hear if method == "transcribe" else self.may_write)
        if method == "transcribe":
            yield Heard(self.transcripts.pop(0), "en")
            return
        for _ in range(order.body.get("length", 1)):
            yield f"data: {json.dumps({'choices': [{'delta': {'content': 'Hi'}}]})}\n\n"


async def until(event):
    while not event.is_set():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.fixture(autouse=True)
def _any_sound_is_speech(monkeypatch):
    def run(_, inputs):
        return (np.abs(inputs["input"]).max(1) > 0.01).astype(float), inputs["h"], inputs["c"]

    monkeypatch.setattr(voice, "_model", lambda: SimpleNamespace(run=run))


@contextmanager
def session(stages):
    families = {"minicpm": FAMILIES["minicpm"], "whisper": open_family(fetch_checkpoint("openai/whisper-tiny"))}
    client = TestClient(scripted_app(stages, families=families), base_url="http://localhost")
    with client.websocket_connect("/v1/realtime", headers={"host": "localhost"}) as socket:
        yield socket


def wait_for(socket, kind):
    while (event := socket.receive_json())["type"] != kind:
        assert event["type"] != "error", event
    return event


def speak(socket):
    socket.send_json({"type": "input_audio_buffer.append", "audio": TURN})


def assert_no_more_responses(socket):
    for _ in range(5):
        socket.send_json({"type": "input_audio_buffer.clear"})
        assert socket.receive_json()["type"] == "input_audio_buffer.cleared"


@pytest.mark.parametrize(
    "also",
    [{"type": "input_audio_buffer.append", "audio": TURN}, {"type": "response.create"}],
    ids=["a turn", "a request"],
)
def test_what_comes_before_a_turns_transcript_shares_its_answer(also):
    with session(stages := Stages("one", "two")) as socket:
        speak(socket)
        socket.send_json(also)
        socket.send_json({"type": "session.update", "session": {}})
        wait_for(socket, "session.updated")
        stages.may_hear.set()
        stages.may_write.set()
        assert wait_for(socket, "response.done")["response"]["status"] == "completed"
        assert_no_more_responses(socket)
    assert len(stages.histories) == 1


def test_a_cough_that_cancels_an_answer_does_not_lose_the_question():
    with session(stages := Stages("question", "")) as socket:
        stages.may_hear.set()
        speak(socket)
        wait_for(socket, "response.created")
        speak(socket)
        assert wait_for(socket, "response.done")["response"]["status"] == "cancelled"
        stages.may_write.set()
        assert wait_for(socket, "response.done")["response"]["status"] == "completed"
    [asked] = stages.histories[-1]
    assert "question" in asked


def test_an_answer_that_is_sending_all_the_time_can_be_cancelled():
    with session(stages := Stages()) as socket:
        stages.may_write.set()
        socket.send_json({"type": "response.create", "response": {"instructions": "Go.", "length": 100_000}})
        wait_for(socket, "response.output_text.delta")
        socket.send_json({"type": "response.cancel"})
        assert wait_for(socket, "response.done")["response"]["status"] == "cancelled"


def test_a_picture_in_every_turn_makes_the_oldest_turns_forgotten():
    item = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_image", "image_url": data_url(noise_png(1))}],
    }
    with session(stages := Stages()) as socket:
        stages.may_write.set()
        for _ in range(20):
            socket.send_json({"type": "conversation.item.create", "item": item})
        socket.send_json({"type": "response.create"})
        assert wait_for(socket, "response.done")["response"]["status"] == "completed"
    assert 10 < len(stages.histories[0]) <= 16
