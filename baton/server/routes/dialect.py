"""Which server's defaults and shapes of answer a request gets: OpenAI's, or with `dialect`, vLLM-Omni's."""

from collections.abc import Sequence

from pydantic import BaseModel

from baton.cluster.deployed import DeployedModel
from baton.config import Dialect
from baton.server.pipelines.context import RequestContext
from baton.server.schemas import ContentPart, Fields, Message
from baton.validation import parse_fields

OPENING, CLOSING = "<|im_start|>", "<|im_end|>"


class _Asked(BaseModel):
    dialect: Dialect | None = None


def is_omni(model: DeployedModel, fields: Fields) -> bool:
    """Whether the request or its alias asks for vLLM-Omni's dialect, or else the model has it."""
    return (parse_fields(_Asked, fields).dialect or model.config.dialect) == "vllm-omni"


def adopt_dialect(request: RequestContext, model: DeployedModel, fields: Fields) -> DeployedModel:
    """Notes the dialect in the request's context, for its answer and its errors. Returns the model."""
    request.is_omni = is_omni(model, fields)
    return model


def as_omni_reads(messages: Sequence[Message]) -> list[Message]:
    """Puts each message's pictures before its text, and drops the markers that vLLM-Omni has its clients write."""

    def unmarked(text: str) -> str:
        is_marked = text.startswith(OPENING) and text.endswith(CLOSING)
        return text.removeprefix(OPENING).removesuffix(CLOSING) if is_marked else text

    def read(content: str | list[ContentPart] | None) -> str | list[ContentPart] | None:
        if not isinstance(content, list):
            return content and unmarked(content)
        parts = [part.model_copy(update={"text": unmarked(part.text)}) if part.text else part for part in content]
        return sorted(parts, key=lambda part: part.type == "text")

    return [message.model_copy(update={"content": read(message.content)}) for message in messages]
