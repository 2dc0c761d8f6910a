"""A chat's messages: read for a family that builds its own prompts, or made safe for vLLM's templates."""

from collections.abc import Iterator, Sequence
from typing import Any

from baton.errors import BadRequest
from baton.models.family import Part, Turn
from baton.server.media import decode_image, require_data_url
from baton.server.schemas import MAX_IMAGES, ContentPart, Message

TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


def has_media(messages: Sequence[Message]) -> bool:
    return any(part.type not in TEXT_PARTS for message in messages for part in _parts(message))


def read_turns(messages: Sequence[Message]) -> list[Turn]:
    """Blocks while it decodes the pictures."""
    parts = [part for message in messages for part in _parts(message)]
    if not parts:
        raise BadRequest("messages: there is no text or image in them", "messages")
    if (count := sum(part.type == "image_url" for part in parts)) > MAX_IMAGES:
        raise BadRequest(f"messages: they hold {count} images, and the limit is {MAX_IMAGES}", "messages")
    return [Turn(message.role, [_read(part) for part in _parts(message)]) for message in messages]


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """vLLM must fetch nothing, and a client's `uuid` would let it name another client's picture in the cache."""
    cleaned = []
    for message in messages:
        entry = message.model_dump(exclude={"images"}, exclude_unset=True)
        if message.images or isinstance(message.content, list):
            entry["content"] = [part.model_dump(exclude={"uuid"}, exclude_unset=True) for part in _parts(message)]
            for key, value in (item for part in entry["content"] for item in part.items()):
                if key.endswith("_url"):
                    require_data_url(_address(value), "messages")
        cleaned.append(entry)
    return cleaned


def _parts(message: Message) -> Iterator[ContentPart]:
    """The pictures of an earlier answer follow its text, and the empty text of a drawing does not count."""
    if isinstance(message.content, list):
        yield from message.content
    elif message.content or (message.content is not None and not message.images):
        yield ContentPart(type="text", text=message.content)
    for url in message.images or ():
        yield ContentPart.model_validate({"type": "image_url", "image_url": {"url": url}})


def _read(part: ContentPart) -> Part:
    if part.type == "image_url":
        return decode_image(_address(getattr(part, "image_url", None)), "messages")
    if part.type not in TEXT_PARTS:
        raise BadRequest(f"messages: this model reads text and image_url parts, not {part.type}", "messages")
    if part.text is None:
        raise BadRequest(f"messages: a part of type {part.type} has no text", "messages")
    return part.text


def _address(value: Any) -> str:
    url = value.get("url") if isinstance(value, dict) else value
    if not isinstance(url, str):
        raise BadRequest("messages: a media part has no url", "messages")
    return url
