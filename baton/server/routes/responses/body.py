"""The fields of a request for a response, and those of the chat or the drawing that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from baton.server.routes.items import FunctionTool, Item, Reasoning, ToolChoice, messages_of, tool_fields, without_nulls
from baton.server.schemas import Body


class ImageTool(BaseModel, extra="allow"):
    """Takes the fields of an image's generation too."""

    type: Literal["image_generation"]
    model: str | None = None
    action: Literal["generate", "edit", "auto"] = "auto"
    partial_images: int = Field(default=0, ge=0, le=3)
    input_image_mask: dict[str, Any] | None = None


class ImageChoice(BaseModel):
    type: Literal["image_generation"]


class TextFormat(BaseModel, extra="allow"):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(BaseModel):
    format: TextFormat | None = None


Tool = Annotated[FunctionTool | ImageTool, Field(discriminator="type"), BeforeValidator(without_nulls)]
Input = Annotated[
    list[Item], BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given)
]


class ResponsesBody(Body):
    """Any other field goes to the chat or the drawing as it is, such as `temperature`, `seed` or `top_k`."""

    input: Input = Field(min_length=1, description="A text, or the whole history as a list of items.")
    instructions: str | None = None
    tools: list[Tool] = Field(default=[])
    tool_choice: ToolChoice | ImageChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning | None = None
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    include: list[str] = Field(default=[])
    top_logprobs: int = Field(default=0, ge=0, le=20)
    truncation: Literal["auto", "disabled"] = Field(default="disabled", description="`auto` forgets the oldest turns.")
    metadata: dict[str, str] = Field(default={})
    store: bool = Field(default=False, description="Nothing is stored, whatever this says.")
    background: bool = False

    @field_validator("background")
    @classmethod
    def _is_in_the_foreground(cls, background: bool) -> bool:
        if background:
            raise ValueError("not supported, since this server stores no responses; use stream")
        return background

    @property
    def image_tool(self) -> ImageTool | None:
        """The tool to draw with, unless there is none, or `tool_choice` rules it out."""
        may_draw = self.tool_choice in ("auto", "required") or isinstance(self.tool_choice, ImageChoice)
        return next((tool for tool in self.tools if isinstance(tool, ImageTool) and may_draw), None)

    @property
    def functions(self) -> list[FunctionTool]:
        return [tool for tool in self.tools if isinstance(tool, FunctionTool)]

    def common_fields(self) -> dict[str, Any]:
        """What a chat and a drawing both get."""
        return {**(self.model_extra or {}), "model": self.model, "messages": messages_of(self.input, self.instructions)}

    def chat_fields(self) -> dict[str, Any]:
        fields = self.common_fields()
        if self.max_output_tokens:
            fields["max_completion_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        if format := self.text.format:
            schema = {"json_schema": {"name": "answer", **(format.model_extra or {})}}
            fields["response_format"] = {"type": format.type} | (schema if format.type == "json_schema" else {})
        if not isinstance(self.tool_choice, ImageChoice):
            fields |= tool_fields(self.functions, self.tool_choice, self.parallel_tool_calls)
        return fields
