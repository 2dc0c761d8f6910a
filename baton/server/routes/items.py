"""The items and tools of Responses and Realtime, and the chat's messages and tools that they stand for."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from baton.cluster.deployed import DeployedModel
from baton.server.media.data_urls import as_data_url
from baton.server.pipelines.catalog import engine_facts, is_openais_name
from baton.server.schemas import Source


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def without_nulls(given: Any) -> Any:
    return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Part(BaseModel):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_audio",
        "output_audio",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: Source = None
    input_audio: dict[str, Any] | None = None
    audio: str | None = Field(default=None, exclude=True)
    transcript: str | None = None

    @model_validator(mode="after")
    def _has_its_picture(self) -> "Part":
        if self.type == "input_image" and not self.image_url:
            raise ValueError("a picture needs an image_url, since this server stores no files")
        return self

    @property
    def words(self) -> str:
        return self.text or self.refusal or self.transcript or ""

    @property
    def is_unheard(self) -> bool:
        return bool(self.audio or self.input_audio) and not self.transcript

    def for_chat(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url}}
        if self.is_unheard:
            return {"type": "input_audio", "input_audio": self.input_audio or {"data": self.audio}}
        return {"type": "text", "text": self.words}


def _is_not_a_reference(kind: Any) -> Any:
    if kind == "item_reference":
        raise ValueError("this server stores no items to refer to. Set store to false, and send the items themselves")
    return kind


class Item(BaseModel):
    type: Annotated[
        Literal["message", "function_call", "function_call_output", "reasoning", "image_generation_call"],
        BeforeValidator(_is_not_a_reference),
    ] = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    name: str | None = None
    call_id: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None
    result: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_nulls(cls, given: Any) -> Any:
        return without_nulls(given)

    @model_validator(mode="after")
    def _is_whole(self) -> "Item":
        for name in REQUIRED[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f"an item of type {self.type} needs its {name}, since this server stores none")
        return self


REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
    "image_generation_call": ("result",),
}


def messages_of(items: Sequence[Item], instructions: str | None) -> list[dict[str, Any]]:
    """A chat's messages. The items of one answer, such as its thought, its text and its calls, make one."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": _content(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_answer(messages[-1], item)
    return messages


def _add_to_answer(answer: dict[str, Any], item: Item) -> None:
    words = item.content if isinstance(item.content, str) else "".join(part.words for part in item.content or ())
    if item.type == "function_call":
        call = {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.arguments}}
        answer.setdefault("tool_calls", []).append(call)
    elif item.type == "image_generation_call":
        answer.setdefault("images", []).append(as_data_url(item.result or ""))
    elif item.type == "reasoning":
        answer["reasoning"] = answer.get("reasoning", "") + words
    else:
        answer["content"] = "\n\n".join(filter(None, [answer["content"], words]))
        for part in item.content if isinstance(item.content, list) else ():
            if part.image_url:
                answer.setdefault("images", []).append(part.image_url)


def _content(given: str | list[Part] | None) -> str | list[dict[str, Any]] | None:
    return [part.for_chat() for part in given] if isinstance(given, list) else given


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedTool(BaseModel):
    type: Literal["function"]
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


class Reasoning(BaseModel):
    effort: str | None = None


def tool_fields(tools: Sequence[FunctionTool], choice: ToolChoice, is_parallel: bool) -> dict[str, Any]:
    """The fields of a chat that has these tools."""
    if not tools and choice in ("none", "auto"):
        return {}
    return {
        "tools": [
            {"type": "function", "function": one.model_dump(exclude={"type"}, exclude_none=True)} for one in tools
        ],
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}},
        "parallel_tool_calls": is_parallel,
    }


def reasoning_fields(reasoning: Reasoning | None, name: str | None, model: DeployedModel) -> dict[str, Any]:
    """The fields of a chat that reasons so. Under one of OpenAI's names, clients ask for it of their own accord."""
    is_habit = is_openais_name(name, model.all_names) and not engine_facts(model).may_reason
    return {"reasoning_effort": reasoning.effort} if reasoning and reasoning.effort and not is_habit else {}
