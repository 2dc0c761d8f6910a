"""Spoken conversations, through `openai`. Every event is checked against its types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.audio import ffmpeg, heard, spoken, wav_of, words_of

EVENT = TypeAdapter(RealtimeServerEvent)
RATE, QUESTION = 24000, "Tell me the capital of France."
HEARD, BY_HAND = "conversation.item.input_audio_transcription.completed", {"input": {"turn_detection": None}}
ENDLESS = {"max_output_tokens": 4000, "ignore_eos": True}


class Call:
    def __init__(self, connection):
        self.connection, self.events = connection, []

    def send(self, type, **fields):
        self.connection.send({"type": type, **fields})

    def say(self, sound, piece=961):
        for start in range(0, len(sound), piece):
            self.send("input_audio_buffer.append", audio=base64.b64encode(sound[start : start + piece]).decode())

    def write(self, text):
        self.send(
            "conversation.item.create",
            item={"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]},
        )

    def until(self, type):
        while True:
            self.events.append(event := EVENT.validate_json(self.connection.recv_bytes()))
            if event.type == type:
                return event
            assert event.type != "error", event

    def all(self, type):
        return [event for event in self.events if event.type == type]

    def sound(self):
        return b"".join(base64.b64decode(event.delta) for event in self.all("response.output_audio.delta"))


@contextmanager
def calling(server, model="gpt-realtime", **session):
    options = {"proxy": None}
    with server.client.realtime.connect(model=model, websocket_connection_options=options) as connection:
        call = Call(connection)
        call.until("session.created")
        call.send("session.update", session={"temperature": 0, "seed": 1, **session})
        call.until("session.updated")
        yield call
    server.wait_until(server.is_idle)


@pytest.fixture(scope="module")
def question(defaults):
    return np.pad(spoken(defaults, QUESTION, RATE), RATE).tobytes()


def test_a_spoken_question_gets_a_spoken_answer_with_the_right_word(defaults, question):
    with calling(defaults) as call:
        call.say(question)
        response = call.until("response.done").response
    assert "paris" in words_of(heard(defaults, wav_of(np.frombuffer(call.sound(), "<i2"), RATE)))
    assert words_of(call.all(HEARD)[0].transcript) == words_of(QUESTION)
    [started], [stopped] = (call.all(f"input_audio_buffer.speech_{step}") for step in ("started", "stopped"))
    assert started.audio_start_ms == pytest.approx(1000 - 300, abs=200)
    assert stopped.audio_end_ms == pytest.approx(len(question) / 48 - 1000, abs=300)  # its own pause, then ours
    deltas = "".join(event.delta for event in call.all("response.output_audio_transcript.delta"))
    assert (response.status, response.output[0].content[0].transcript) == ("completed", deltas)


def test_the_transcription_that_began_in_a_turns_last_pause_is_not_repeated(defaults, question):
    with calling(defaults) as call, defaults.counting("whisper") as done:
        call.say(question, piece=len(question))  # so that the pause within it is over before any work begins
        call.until("response.done")
    assert done["encoded_items"] == 1


def test_a_turn_may_be_committed_by_hand_and_answered_in_text(defaults, question):
    with calling(defaults, audio=BY_HAND, output_modalities=["text"]) as call:
        call.say(bytes(20_000))
        call.send("input_audio_buffer.clear")
        call.say(question)
        call.send("input_audio_buffer.commit")
        call.send("response.create")
        assert "Paris" in call.until("response.output_text.done").text
    assert call.all(HEARD)[0].usage.seconds == pytest.approx(len(question) / 2 / RATE, abs=0.01)
    assert not call.all("input_audio_buffer.speech_started") + call.all("response.output_audio.delta")


def test_a_telephones_format_goes_in_and_comes_out(defaults, question):
    telephone = {"format": {"type": "audio/pcmu"}}
    with calling(defaults, audio={"input": telephone, "output": telephone}) as call:
        call.say(ffmpeg(wav_of(np.frombuffer(question, "<i2"), RATE), "-f", "mulaw", "-ar", "8000"), piece=160)
        call.until("response.done")
    as_au = b".snd" + np.array([24, len(call.sound()), 1, 8000, 1], ">u4").tobytes() + call.sound()
    assert "paris" in words_of(heard(defaults, as_au))


def test_the_user_interrupts_and_the_model_remembers_only_what_was_heard(defaults, question):
    with calling(defaults) as call:
        call.write("Describe Paris in several short sentences.")
        call.send("response.create", response=ENDLESS)
        item_id = call.until("response.output_audio.delta").item_id
        call.say(question[: 4 * RATE])
        interrupted = call.until("response.done").response
        assert (interrupted.status, interrupted.status_details.reason) == ("cancelled", "turn_detected")
        call.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=900)
        call.send("conversation.item.retrieve", item_id=item_id)
        kept = call.until("conversation.item.retrieved").item.content[0].transcript
        assert 1 <= len(kept.split()) <= 5
        assert interrupted.output[0].content[0].transcript.startswith(f"{kept} ")
        call.say(question[4 * RATE :])
        assert call.until("response.done").response.status == "completed"


def test_a_response_is_cancelled_or_ends_with_its_socket(defaults):
    with defaults.counting("chat") as done, calling(defaults, **ENDLESS) as call:
        call.write("Tell a story.")
        call.send("response.create")
        call.until("response.output_audio_transcript.delta")
        call.send("response.create")
        assert call.until("error").error.code == "conversation_already_has_active_response"
        call.send("response.cancel")
        assert call.until("response.done").response.status_details.reason == "client_cancelled"
        call.send("response.create")
        call.until("response.output_audio_transcript.delta")
    assert done["generated_tokens"] < 1000
    assert sum(defaults.metric("baton_requests_total", route="/v1/realtime", status="499")) >= 2


def test_a_function_is_called_and_its_result_is_read(defaults):
    city = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    with calling(defaults, tools=[{"type": "function", "name": "weather", "parameters": city}]) as call:
        call.write("How is the weather in Paris?")
        call.send("response.create", response={"tool_choice": {"type": "function", "name": "weather"}})
        made = call.until("response.function_call_arguments.done")
        assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Paris"})
        before = call.until("response.done").response.usage.input_tokens
        call.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": made.call_id, "output": "Sunny. " * 20},
        )
        call.send("response.create", response={"max_output_tokens": 4})
        response = call.until("response.done").response
    assert response.usage.input_tokens > before + 40
    assert (response.status, bool(call.sound())) == ("incomplete", True)


def test_a_session_may_only_transcribe_and_noise_is_no_turn(defaults, question):
    with calling(defaults, "whisper") as call:
        call.say(np.random.default_rng(0).normal(0, 500, 2 * RATE).astype("<i2").tobytes() + 2 * question, piece=50_000)
        assert [words_of(call.until(HEARD).transcript) for _ in range(2)] == [words_of(QUESTION)] * 2
    assert len(call.all("input_audio_buffer.committed")) == 2
    assert not call.all("response.created")


def test_a_wrong_event_gets_an_error_that_names_its_field_and_the_session_goes_on(defaults, question):
    wrong = [
        ("dance", {}, "type"),
        ("input_audio_buffer.append", {"audio": "!"}, "audio"),
        ("input_audio_buffer.append", {}, "audio"),
        ("session.update", {"session": {"voice": "alloy"}}, "session.voice"),
        ("session.update", {"session": {"model": "nobody"}}, "model"),
        ("session.update", {"session": {"audio": {"output": {"voice": "nobody"}}}}, "session.audio.output.voice"),
        (
            "session.update",
            {"session": {"audio": {"input": {"format": {"rate": 1}}}}},
            "session.audio.input.format.rate",
        ),
        ("conversation.item.create", {"item": {"type": "message"}}, "item"),
        ("conversation.item.delete", {"item_id": "nothing"}, "item_id"),
        ("input_audio_buffer.commit", {}, None),
        ("response.cancel", {}, None),
    ]
    with calling(defaults) as call:
        for type, fields, param in wrong:
            call.send(type, event_id="mine", **fields)
            error = call.until("error").error
            assert (error.param, error.event_id) == (param, "mine"), error
        call.send("response.create")
        assert "nothing to answer" in call.until("response.done").response.status_details.error.message
        sound = {"type": "input_audio", "audio": base64.b64encode(question).decode()}
        call.send("conversation.item.create", item={"type": "message", "role": "user", "content": [sound]})
        call.send("response.create")
        assert "Paris" in call.until("response.output_audio_transcript.done").transcript
