"""What only the miniatures can show of `/v1/responses`, and of a chat that speaks."""

import base64

from tests.support.cases import assert_same_sound
from tests.support.chat import ask
from tests.support.responses import joined, streamed


def test_reasoning_is_an_item_of_its_own(server):
    forced = {"structured_outputs": {"choice": ["<think> a plan </think> the answer"]}}
    events, response = streamed(server, model="bagel", input="Why?", reasoning={"effort": "high"}, extra_body=forced)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (joined(events, "reasoning_text"), response.output_text) == ("a plan", "the answer")


def test_one_models_answer_is_spoken_by_another(server):
    sound = {"voice": "alloy", "format": "pcm16", "seed": 1, "max_new_tokens": 4}
    asked = {"modalities": ["text", "audio"], "audio": sound, "structured_outputs": {"choice": ["Good morning."]}}
    audio = ask(server, "chat", "Hello", **asked).choices[0].message.audio
    assert audio.transcript == "Good morning."
    alone = server.http.post("/v1/audio/speech", json=sound | {"input": audio.transcript, "response_format": "pcm"})
    assert_same_sound(base64.b64decode(audio.data), alone.content)
