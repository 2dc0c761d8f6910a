"""The tool calls in a chat's history. Servers word them in many ways, and clients send them back as they came."""

import json
from collections.abc import Mapping

from baton.errors import BadRequest
from baton.server.schemas import Message

FIRST_ID = "call00000"  # of a call that came without one; Mistral's templates want nine letters and digits


def calls_of(message: Message) -> list[dict[str, object]]:
    """A message's calls, each with an id, a name, and its arguments as a JSON text."""
    calls = list(message.tool_calls or ())
    if function := getattr(message, "function_call", None):
        calls.append({"function": function})
    return [
        {"id": str(call.get("id") or f"call{index:05}"), "type": "function", "function": _function(call)}
        for index, call in enumerate(calls)
    ]


def calls_as_text(message: Message) -> list[str]:
    """A message's calls, for a model that has no format of its own for them."""
    return [json.dumps(call["function"], ensure_ascii=False) for call in calls_of(message)]


def _function(call: Mapping[str, object]) -> dict[str, str]:
    given = call.get("function") or call.get("custom")
    if not (isinstance(given, dict) and isinstance(given.get("name"), str)):
        raise BadRequest("messages: a tool call has no function with a name", "messages")
    arguments = {"input": given["input"]} if "input" in given else given.get("arguments") or {}
    as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": given["name"], "arguments": as_text}
