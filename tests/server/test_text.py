"""The parts of the chat API that are the same for every model that writes, and `/v1/completions`."""

import json
import re

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.models.hub.source import fetch_checkpoint
from tests.support.chat import EARLIER_ANSWERS, ask, text, user
from tests.support.gateways import CHAT
from tests.support.servers import SMOLLM

every_model = pytest.mark.parametrize("model", ["chat", "bagel", "mammoth", "minicpm"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
NAMED = {"type": "function", "function": {"name": "weather"}}


def final_message(server, model, stream, **fields):
    request = {"model": model, "messages": [user("What is the weather in Paris?")], "temperature": 0, **fields}
    if not stream:
        return server.client.chat.completions.create(**request, max_tokens=200).choices[0].message
    with server.client.chat.completions.stream(**request, max_tokens=200) as events:
        return events.get_final_completion().choices[0].message


@every_model
@both_ways
def test_a_schema_is_obeyed(server, model, stream):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    assert json.loads(final_message(server, model, stream, response_format=format).content)["city"] in ("Paris", "Rome")


@every_model
@both_ways
def test_a_named_tool_is_called(server, model, stream):
    [call] = final_message(server, model, stream, tools=TOOLS, tool_choice=NAMED).tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("model", ["chat", "bagel"])
def test_a_required_tool_is_called_and_its_result_read(server, model):
    message = final_message(server, model, False, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    [call] = message.tool_calls
    assert call.function.name in ("weather", "time")
    short, long = (
        ask(server, model, "Well?", message.model_dump(), result, tools=TOOLS, tool_choice="none", max_tokens=1).usage
        for result in ({"role": "tool", "tool_call_id": call.id, "content": words} for words in ("Rain", "Rain " * 9))
    )
    assert long.prompt_tokens > short.prompt_tokens


@every_model
def test_sampling_options_apply(server, model):
    fields = {"top_k": 20, "min_p": 0.01, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"5": 1}}
    reply = ask(
        server, model, "Count.", **fields, n=2, temperature=1, min_tokens=5, max_tokens=5, logprobs=True, top_logprobs=3
    )
    assert [[len(token.top_logprobs) for token in choice.logprobs.content] for choice in reply.choices] == [[3] * 5] * 2
    whole = text(server, model, "Count.", temperature=0, max_tokens=12, ignore_eos=True)
    stop = next(letter for letter in reversed(whole) if letter.isascii() and letter.isalpha())
    assert (
        text(server, model, "Count.", temperature=0, max_tokens=12, ignore_eos=True, stop=stop) == whole.split(stop)[0]
    )


@every_model
def test_sampled_text_follows_the_seed(server, model):
    fields = {"temperature": 1.2, "top_p": 0.9, "max_tokens": 16}
    first, again, other = (text(server, model, "Tell me a story.", **fields, seed=seed) for seed in (-1, -1, 6))
    assert first == again != other


@every_model
def test_a_completion_is_the_same_whole_and_streamed(server, model):
    request = {"model": model, "prompt": "The sea is", "temperature": 0, "max_tokens": 6}
    [whole] = server.client.completions.create(**request, echo=True, logprobs=1).choices
    pieces = [chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True)]
    assert whole.text == "The sea is" + "".join(pieces) != "The sea is"
    assert all(logprob <= 0 for logprob in whole.logprobs.token_logprobs[1:])


def test_completions_equal_those_of_transformers(server):
    folder, prompts = fetch_checkpoint(SMOLLM).folder, ["The capital of France is", "def add(a, b):"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reply = server.client.completions.create(model="chat", prompt=prompts, temperature=0, max_tokens=8)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        written = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=8)[0]
        assert prompt + choice.text == tokenizer.decode(written, skip_special_tokens=True)


@every_model
@pytest.mark.parametrize("prompt", [None, [], [10**8], [-1], {"a": 1}])
def test_a_bad_prompt_is_a_400(server, model, prompt):
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model=model, prompt=prompt)


@pytest.mark.parametrize(
    ("model", "fields", "reason"),
    [
        ("chat", {"reasoning_effort": "high"}, "cannot reason"),
        ("mammoth", {"chat_template_kwargs": {"enable_thinking": True}}, "cannot reason"),
        ("bagel", {"chat_template_kwargs": {"style": "short"}}, "style"),
        ("bagel", {"add_generation_prompt": False}, "add_generation_prompt"),
        ("bagel", {"think": True, "tools": TOOLS, "tool_choice": NAMED}, "cannot reason before"),
        ("bagel", {"thinking_token_budget": 0}, "thinking_token_budget"),
        ("chat", {"documents": [{"text": "a"}]}, "documents"),
        ("chat", {"chat_template": "{{ 1 }}"}, "trust_request_chat_template"),
        ("minicpm", {"media_io_kwargs": {"video": {"num_frames": 3}}}, "media_io_kwargs"),
        ("chat", {"lora": {"name": "a"}}, "adapter"),
        (
            "bagel",
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 1}}}},
            ".",
        ),
    ],
)
def test_what_a_model_cannot_do_is_a_400(server, model, fields, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        ask(server, model, "Hi", **fields)


@both_ways
@pytest.mark.parametrize("model", ["chat", "bagel"])
@pytest.mark.parametrize("choice", [{}, {"tool_choice": "auto"}])
def test_tools_that_a_model_cannot_be_shown_are_left_out_and_a_header_says_so(server, model, choice, stream):
    body = {"model": model, "messages": [user("Hello")], "temperature": 0, "max_tokens": 3, "stream": stream}
    plain, with_tools = (server.http.post(CHAT, json=body | more) for more in ({}, {"tools": TOOLS, **choice}))
    assert (plain.headers.get("x-tools-offered"), with_tools.headers["x-tools-offered"]) == (None, "false")
    first, second = ("".join(re.findall('"content":"([^"]*)"', reply.text)) for reply in (plain, with_tools))
    assert first == second != ""


@every_model
@pytest.mark.parametrize("earlier", EARLIER_ANSWERS)
def test_whatever_a_server_answered_can_be_sent_back(server, model, earlier):
    assert ask(server, model, "Hi", *earlier, "Go on", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("model", ["chat", "bagel"])
def test_a_top_p_of_0_takes_the_likeliest_token(server, model):
    fields = {"max_tokens": 8, "top_p": 0, "temperature": 1.5}
    assert text(server, model, "Hello", **fields) == text(server, model, "Hello", max_tokens=8, temperature=0)


def test_many_stop_strings_are_taken(server):
    stops = [*(f"never {number}" for number in range(15)), " of"]
    assert text(server, "chat", "What is the capital of France?", temperature=0, stop=stops) == "The capital"


@pytest.mark.parametrize(
    ("stop", "message"),
    [(["a", 1], "stop.1: Input should be a valid string"), (list("ab" * 40), "stop: .* at most 64")],
)
def test_a_mistake_is_named_in_the_form_that_was_sent(server, stop, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(server, "chat", "Hello", stop=stop)


@every_model
@pytest.mark.parametrize(
    "fields", [{"words": 300_000}, {"words": 1, "max_tokens": 1_000_000}], ids=["prompt", "answer"]
)
@both_ways
def test_a_request_past_the_context_has_its_code(server, model, fields, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, model, "a 1 " * fields["words"], stream=stream, **fields)
    assert refusal.value.code == "context_length_exceeded"
