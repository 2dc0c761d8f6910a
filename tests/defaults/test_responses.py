"""`/v1/responses`, through `openai` and the Agents SDK."""

import asyncio
import json
import re
from typing import Literal

import agents
import openai
import pytest
from pydantic import BaseModel

from recipes.shapes.judge import see
from recipes.shapes.lessons import Wish
from tests.defaults.test_answers import red_circle
from tests.support.cases import data_url, open_image
from tests.support.chat import text, user
from tests.support.responses import joined, streamed, whole

QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY | {"additionalProperties": False}}
DRAWING = {"model": "gpt-5", "tools": [{"type": "image_generation"}], "extra_body": {"seed": 1}}


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


def test_the_answer_is_the_chats_whole_and_streamed(defaults):
    asked = {"model": "chat", "input": QUESTION, "instructions": "Be brief.", "temperature": 0, "store": True}
    expected = text(defaults, "chat", {"role": "system", "content": "Be brief."}, QUESTION, temperature=0)
    response = whole(defaults, **asked)
    assert (response.output_text, response.status, response.store) == (expected, "completed", False)
    events, last = streamed(defaults, **asked)
    assert joined(events, "output_text") == last.output_text == expected
    assert last.usage == response.usage
    with defaults.client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == expected


def test_a_limit_makes_it_incomplete_and_logprobs_come_if_asked(defaults):
    events, response = streamed(defaults, model="chat", input="Tell a story.", max_output_tokens=3, top_logprobs=2)
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [len(one.top_logprobs) for one in response.output[0].content[0].logprobs] == [2, 2, 2]


def test_it_looks_at_a_picture(defaults):
    parts = [
        {"type": "input_image", "image_url": data_url(red_circle())},
        {"type": "input_text", "text": "What is it?"},
    ]
    response = whole(defaults, model="chat", input=[user(parts)], temperature=0, max_output_tokens=12)
    assert re.search("red|circ", response.output_text.lower())


def test_structured_output_is_parsed(defaults):
    response = defaults.client.responses.parse(model="chat", input=QUESTION, text_format=Capital, temperature=0)
    assert response.output_parsed == Capital(city="Paris")


def test_a_call_is_made_and_its_result_is_read(defaults):
    history, asked = [user("How is the weather in Paris?")], {"model": "chat", "tools": [WEATHER], "temperature": 0}
    events, response = streamed(defaults, input=history, tool_choice={"type": "function", "name": "weather"}, **asked)
    [call] = response.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    assert joined(events, "function_call_arguments") == call.arguments
    history += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny. " * 20}]
    assert (
        whole(defaults, input=history, max_output_tokens=1, **asked).usage.input_tokens
        > response.usage.input_tokens + 40
    )


def test_it_draws_with_previews_and_a_later_turn_edits(defaults):
    events, drawn = streamed(
        defaults, input="a red circle", **DRAWING | {"tools": [{"type": "image_generation", "partial_images": 2}]}
    )
    previews = [event for event in events if event.type.endswith("partial_image")]
    assert [(one.partial_image_index, open_image(one.partial_image_b64).size) for one in previews] == [
        (0, (128, 128)),
        (1, (128, 128)),
    ]
    call, message = drawn.output
    assert (call.type, call.action, see(open_image(call.result))) == (
        "image_generation_call",
        "generate",
        Wish("circle", "red"),
    )
    edit, _ = whole(
        defaults, input=[user("a red circle"), call.to_dict(), message.to_dict(), user("make it green")], **DRAWING
    ).output
    assert (edit.action, see(open_image(edit.result))) == ("edit", Wish("circle", "green"))


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"tool_choice": "none"}, "message"),
        ({"model": "chat"}, "message"),
        ({"model": "chat", "tool_choice": {"type": "image_generation"}}, "image_generation_call"),
        ({"model": "chat", "tools": [{"type": "image_generation", "model": "shapes"}]}, "image_generation_call"),
        ({"model": "shapes", "tools": []}, "image_generation_call"),
    ],
    ids=str,
)
def test_whether_it_draws(defaults, fields, kind):
    assert whole(defaults, input="a red circle", max_output_tokens=1, **DRAWING | fields).output[0].type == kind


def test_truncation_forgets_the_oldest_turns(defaults):
    history = [user("word " * 9000), {"role": "assistant", "content": "Yes."}, user(QUESTION)]
    with pytest.raises(openai.BadRequestError) as caught:
        whole(defaults, model="chat", input=history)
    assert caught.value.code == "context_length_exceeded"
    assert "Paris" in whole(defaults, model="chat", input=history, truncation="auto", temperature=0).output_text


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the whole history"),
        ({"conversation": "conv_1"}, "conversation", "Send the whole history"),
        ({"background": True}, "background", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "store to false"),
        ({"input": [{"type": "image_generation_call", "id": "ig_1"}]}, "input", "needs its result"),
        ({"input": [user([{"type": "input_image", "file_id": "file_1"}])]}, "input", "image_url"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,x"}])]}, "input", "input: this is not an image"),
        ({"input": [user([{"type": "input_file", "file_data": "x"}])]}, "input", "input.0.content.0.type"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tool_choice": {"type": "image_generation"}}, "tool_choice", "no image_generation"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"temperature": -1, "stream": True}, "temperature", "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_its_field(defaults, fields, param, advice):
    with pytest.raises(openai.BadRequestError, match=advice) as caught:
        defaults.client.responses.create(**{"model": "chat", "input": "Hi", **fields})
    assert caught.value.param == param


def test_the_agents_sdk_on_its_defaults(defaults, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{defaults.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents.set_tracing_disabled(True)  # or it sends traces to its makers
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Sunny"

    async def run():
        plain = agents.Agent(name="Guide", instructions="Answer in one sentence.")
        first = await agents.Runner.run(plain, QUESTION)
        assert "Paris" in first.final_output
        second = agents.Runner.run_streamed(plain, [*first.to_input_list(), user("And of Italy?")])
        events = [event.data async for event in second.stream_events() if event.type == "raw_response_event"]
        assert joined(events, "output_text") == second.final_output != ""
        assert isinstance((await agents.Runner.run(plain.clone(output_type=Capital), QUESTION)).final_output, Capital)
        # This model's template cannot offer it a tool, so a call must be required.
        forced = agents.ModelSettings(tool_choice="weather", max_tokens=40, temperature=0)
        await agents.Runner.run(plain.clone(tools=[weather], model_settings=forced), "How is the weather in Paris?")
        assert asked == ["Paris"]
        painter = agents.Agent(name="Painter", tools=[agents.ImageGenerationTool({"type": "image_generation"})])
        drawn, _ = (await agents.Runner.run(painter, "a blue square")).new_items
        assert open_image(drawn.raw_item.result).size == (128, 128)

    asyncio.run(run())
