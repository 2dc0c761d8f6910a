"""The items of a response, from deltas that only some parsers of tools give."""

import pytest

from baton.server.pipelines.deltas import CallDelta, Delta, Function, Usage
from baton.server.routes.items import Item, messages_of
from baton.server.routes.responses.body import ResponsesBody
from baton.server.routes.responses.events import ResponseBuilder


def test_a_thought_is_an_item_and_text_within_a_call_follows_it():
    builder = ResponseBuilder(ResponsesBody(input="Hi"), "model")
    deltas = [
        Delta(reasoning="Hm."),
        Delta(tool_calls=[CallDelta(0, "a", function=Function("f", '{"x"'))]),
        Delta(content="Done."),
        Delta(
            tool_calls=[CallDelta(0, function=Function(arguments=": 1}")), CallDelta(1, "b", function=Function("g"))]
        ),
    ]
    for events in (*map(builder.add, deltas), builder.end(Usage())):
        list(events)
    [answer] = messages_of([Item(**item) for item in builder.response["output"]], None)
    assert (answer["reasoning"], answer["content"]) == ("Hm.", "Done.")
    assert [tuple(call["function"].values()) for call in answer["tool_calls"]] == [("f", '{"x": 1}'), ("g", "{}")]


@pytest.mark.parametrize("sound", [{"audio": "AAAA"}, {"input_audio": {"data": "AAAA"}}])
def test_sound_reaches_the_chat_in_either_spelling(sound):
    [message] = messages_of([Item(role="user", content=[{"type": "input_audio", **sound}])], None)
    assert message["content"] == [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]
