"""What only the miniatures can show of `/v1/responses`, and of a chat that speaks."""

import base64

from tests.support.cases import assert_same_sound
from tests.support.chat import ask
from tests.support.responses import joined, streamed


def test_reasoning_is_an_item_of_its_own(server):
    expected = ask(server, "bagel", "Why?", reasoning_effort="high", temperature=0, max_tokens=12).choices[0].message
    asked = {"input": "Why?", "reasoning": {"effort": "high"}, "temperature": 0, "max_output_tokens": 12}
    events, response = streamed(server, model="bagel", **asked)
    assert (joined(events, "reasoning_text"), response.output_text) == (expected.reasoning or "", expected.content)


def test_one_models_answer_is_spoken_by_another(server):
    sound = {"voice": "alloy", "format": "pcm16", "seed": 1, "max_new_tokens": 4}
    asked = {"modalities": ["text", "audio"], "audio": sound, "temperature": 0, "max_tokens": 3}
    audio = ask(server, "chat", "Hello", **asked).choices[0].message.audio
    alone = server.http.post("/v1/audio/speech", json=sound | {"input": audio.transcript, "response_format": "pcm"})
    assert_same_sound(base64.b64decode(audio.data), alone.content)
