"""Chat requests in few words."""

from contextlib import contextmanager

from tests.support.cases import data_url

RESULT = {"role": "tool", "tool_call_id": "a", "content": "Sunny"}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "weather", "arguments": ""}},
    {"id": "a", "type": "function", "index": 0, "function": {"name": "weather", "arguments": '{"city": "Par'}},
    {"function": {"name": "weather", "arguments": {"city": "Paris"}}},
    {"id": "a", "type": "custom", "custom": {"name": "shell", "input": "ls"}},
]
EARLIER_ANSWERS = [
    *([{"role": "assistant", "content": None, "tool_calls": [call]}, RESULT] for call in CALLS),
    [{"role": "assistant", "function_call": {"name": "f", "arguments": None}}, {"role": "function", "content": None}],
    [{"role": "assistant", "content": None, "refusal": "No.", "audio": None, "annotations": [], "tool_calls": None}],
    [{"role": "assistant", "content": [], "tool_calls": [], "function_call": None}],
]


def user(content):
    return {"role": "user", "content": content}


def picture(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else data_url(source)}}


def video(content):
    return {"type": "video_url", "video_url": {"url": data_url(content, "video/mp4")}}


def ask(server, model, *messages, **fields):
    messages = [user(message) if isinstance(message, str | list) else message for message in messages]
    return server.client.chat.completions.create(
        model=model, messages=messages, stream=fields.pop("stream", False), extra_body=fields
    )


def text(server, model, *messages, **fields):
    return ask(server, model, *messages, **fields).choices[0].message.content


@contextmanager
def stream_beside(server, model, tokens=100):
    """A stream that begins before the block, and must come to its end."""
    options = {"stream_options": {"include_usage": True}, "ignore_eos": True}
    chunks = iter(ask(server, model, "Go on.", stream=True, max_tokens=tokens, **options))
    next(chunks)
    yield
    assert list(chunks)[-1].usage.completion_tokens == tokens
