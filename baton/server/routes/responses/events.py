"""Builds a response item by item, and words each step as the event that a stream has for it."""

import time
from collections.abc import Iterator
from typing import Any

from baton.server.pipelines.deltas import CallDelta, Delta, Usage
from baton.server.routes.items import new_id
from baton.server.routes.responses.body import ResponsesBody

Event = dict[str, Any]
ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "tool_choice",
    "tools",
    "truncation",
}


class ResponseBuilder:
    """Its methods yield events. An event shares objects with the response, so it must be sent before the next."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        given = body.model_extra or {}
        self.response: dict[str, Any] = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            "background": False,
            "text": {"format": body.text.format.model_dump() if body.text.format else {"type": "text"}},
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{name: given.get(name) for name in ("temperature", "top_p")},
            **body.model_dump(include=ECHOED),
        }
        self._item: dict[str, Any] = {}  # that is being written, if any is
        self._call_index = -1
        self._after_calls = {"reasoning": "", "message": ""}  # held back, since a call may go on after some text

    def begin(self) -> Iterator[Event]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self.response}

    def add(self, delta: Delta) -> Iterator[Event]:
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.content)):
            if text and self._call_index >= 0:
                self._after_calls[kind] += text
            elif text:
                yield from self._add_text(kind, text, delta.logprobs if kind == "message" else [])
        for call in delta.tool_calls or ():
            yield from self._add_call(call)

    def begin_image(self, details: dict[str, Any]) -> Iterator[Event]:
        yield from self._open({"type": "image_generation_call", "id": new_id("ig"), "result": None, **details})
        yield self._about_item("image_generation_call.in_progress")
        yield self._about_item("image_generation_call.generating")

    def preview(self, index: int, base64: str) -> Event:
        details = {name: self._item[name] for name in ("background", "output_format", "quality", "size")}
        return self._about_item(
            "image_generation_call.partial_image", partial_image_index=index, partial_image_b64=base64, **details
        )

    def end_image(self, base64: str, revised_prompt: str | None) -> Event:
        self._item |= {"result": base64, "revised_prompt": revised_prompt}
        return self._about_item("image_generation_call.completed")

    def end(self, usage: Usage, is_cut_short: bool = False) -> Iterator[Event]:
        status = "incomplete" if is_cut_short else "completed"
        for kind, text in self._after_calls.items():
            if text.strip():
                yield from self._add_text(kind, text, [])
        if self._item.get("type") in (None, "image_generation_call"):  # agents ask again until they get a message
            yield from self._open_text("message")
        yield from self._close(status)
        read, written = usage.prompt_tokens_details or {}, usage.completion_tokens_details or {}
        self.response |= {
            "status": status,
            "completed_at": None if is_cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": read.get("cached_tokens") or 0, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": written.get("reasoning_tokens") or 0},
                "total_tokens": usage.total_tokens,
            },
        }
        yield {"type": f"response.{status}", "response": self.response}

    def fail(self, error: dict[str, Any]) -> Iterator[Event]:
        """Tells of an error twice, since clients look for one event or the other. OpenAI's raises at the second."""
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": error["message"]}}
        yield {"type": "response.failed", "response": self.response}
        yield error | {"type": "error", "error": error}

    def _add_text(self, kind: str, text: str, logprobs: list[Any]) -> Iterator[Event]:
        if self._item.get("type") != kind:
            yield from self._open_text(kind)
        [part] = self._item["content"]
        part["text"] += text
        scores = {"logprobs": logprobs} if kind == "message" else {}
        part.get("logprobs", []).extend(logprobs)
        yield self._about_item(f"{part['type']}.delta", content_index=0, delta=text, **scores)

    def _open_text(self, kind: str) -> Iterator[Event]:
        part: dict[str, Any]
        if kind == "message":
            yield from self._open({"type": kind, "id": new_id("msg"), "role": "assistant", "content": []})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._open({"type": kind, "id": new_id("rs"), "summary": [], "content": []})
            part = {"type": "reasoning_text", "text": ""}
        self._item["content"].append(part)
        yield self._about_item("content_part.added", content_index=0, part=part)

    def _add_call(self, call: CallDelta) -> Iterator[Event]:
        if call.index != self._call_index:
            self._call_index = call.index
            identity = {"id": new_id("fc"), "call_id": call.id or new_id("call"), "name": call.function.name or ""}
            yield from self._open({"type": "function_call", **identity, "arguments": ""})
        if call.function.arguments:
            self._item["arguments"] += call.function.arguments
            yield self._about_item("function_call_arguments.delta", delta=call.function.arguments)

    def _open(self, item: dict[str, Any]) -> Iterator[Event]:
        yield from self._close("completed")
        self._item = item | {"status": "in_progress"}
        self.response["output"].append(self._item)
        yield self._with_item("added")

    def _close(self, status: str) -> Iterator[Event]:
        if not (item := self._item):
            return
        for part in item.get("content", ()):
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._about_item(f"{part['type']}.done", content_index=0, text=part["text"], **scores)
            yield self._about_item("content_part.done", content_index=0, part=part)
        if item["type"] == "function_call":
            item["arguments"] = item["arguments"] or "{}"
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"] = status
        yield self._with_item("done")
        self._item = {}

    def _with_item(self, step: str) -> Event:
        return {
            "type": f"response.output_item.{step}",
            "output_index": len(self.response["output"]) - 1,
            "item": self._item,
        }

    def _about_item(self, step: str, **details: Any) -> Event:
        place = {"item_id": self._item["id"], "output_index": len(self.response["output"]) - 1}
        return {"type": f"response.{step}", **place, **details}
