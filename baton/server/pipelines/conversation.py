"""A chat's messages: read for a family that builds its own prompts, or made safe for vLLM's templates."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pybase64

from baton.errors import BadRequest
from baton.models.ar.video import Video
from baton.models.family import Family, Part, Turn
from baton.models.sound.clips import check_clip
from baton.server.media.data_urls import FRAME_LIST, as_data_url
from baton.server.media.intake import MediaReader, check_count
from baton.server.media.pictures import read_image
from baton.server.pipelines.tool_calls import FIRST_ID, calls_as_text, calls_of
from baton.server.schemas import ContentPart, Message
from baton.stages.ar.client import Attachment
from baton.tasks import gather

TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
EMBEDDING_PARTS = ("image_embeds", "video_embeds", "audio_embeds", "prompt_embeds")
IMAGE_PARTS = ("image_url", "input_image")
SOUND_PARTS = ("audio_url", "input_audio")
DECODER_BYTES = 128 << 20  # for the frames of a video that is being read

Read = TypeVar("Read")
Said = TypeVar("Said", Message, Turn)


def has_media(messages: Sequence[Message]) -> bool:
    return bool(media_of(messages))


def media_of(messages: Sequence[Message]) -> list[ContentPart]:
    return [part for message in messages for part in _parts(message) if _is_media(part)]


def count_characters(messages: Sequence[Message]) -> int:
    """The length of all that is not media in the messages."""
    parts = [part for message in messages for part in _parts(message) if part.type in TEXT_PARTS]
    others = [*(one.model_extra for one in (*parts, *messages)), *(message.tool_calls for message in messages)]
    return sum(len(part.text or "") for part in parts) + sum(len(str(other)) for other in others if other)


def texts_of(messages: Sequence[Message]) -> list[str]:
    return [part.text for message in messages for part in _parts(message) if part.text and part.type in TEXT_PARTS]


def count_parts(messages: object) -> int:
    """How many messages and parts there are, before they are validated, which takes time for each."""
    if not isinstance(messages, list):
        return 0
    lists = (message.get(name) for message in messages if isinstance(message, dict) for name in ("content", "images"))
    return sum(len(one) for one in lists if isinstance(one, list)) + len(messages)


def routing_key(messages: Sequence[Message]) -> str:
    """A key that is the same for every turn of a conversation, and for all that begin with the same picture."""
    first = next((message for message in messages if message.role == "user"), messages[0])
    parts = list(_parts(first))
    opening = [part for part in parts if _is_media(part)][:1] or parts
    return hashlib.sha256("".join(part.model_dump_json() for part in opening).encode()).hexdigest()


def with_newest_pictures(messages: Sequence[Message], count: int | None) -> list[Message]:
    """Drops what came before the last `count` messages with pictures, if more than those have some."""
    return _from_newest(messages, [has_media([message]) for message in messages], count)


def without_oldest_pictures(turns: Sequence[Turn]) -> list[Turn]:
    """Drops what came before the second turn with pictures, if there is one."""
    pictured = [not all(isinstance(part, str) for part in turn.parts) for turn in turns]
    return _from_newest(turns, pictured, max(1, sum(pictured) - 1))


def _from_newest(history: Sequence[Said], pictured: Sequence[bool], count: int | None) -> list[Said]:
    """The history from its `count`-th last entry with pictures on, and the instructions for the whole chat."""
    places = [index for index, has_pictures in enumerate(pictured) if has_pictures]
    start = places[-count] if count and len(places) > count else 0
    return [
        said
        for index, said in enumerate(history)
        if index >= start or (said.role in ("system", "developer") and not pictured[index])
    ]


async def read_turns(messages: Sequence[Message], media: MediaReader, family: Family) -> list[Turn]:
    read = partial(_for_family, family=family)
    turns = [
        Turn(message.role, [*parts, *calls_as_text(message)])
        for message, parts in zip(messages, await _read_all(messages, media, read), strict=True)
    ]
    if not any(turn.parts for turn in turns):
        raise BadRequest("messages: there is no text or image in them", "messages")
    return turns


def tidied(message: Message, shows_tool_calls: bool) -> Message:
    """A message that any template can render: it has content, and its calls are in the usual form or in its text."""
    given = message.model_dump(
        exclude={"content", "tool_calls", "function_call"}, exclude_unset=True, exclude_none=True
    )
    content = message.content or str(given.pop("refusal", ""))
    if message.role in ("tool", "function"):
        given |= {"role": "tool", "tool_call_id": given.get("tool_call_id", FIRST_ID)}
    if (calls := calls_of(message)) and shows_tool_calls:
        given["tool_calls"] = calls
    elif calls and isinstance(content, str):
        content = "\n".join(filter(None, [content, *calls_as_text(message)]))
    elif calls and isinstance(content, list):
        content = [*content, *(ContentPart(type="text", text=call) for call in calls_as_text(message))]
    return Message.model_validate(given | {"content": content})


async def for_template(messages: Sequence[Message], media: MediaReader, family: Family) -> list[dict[str, object]]:
    """The messages as vLLM's chat templates take them, with nothing left for vLLM to fetch."""
    read = partial(_for_vllm, family=family)
    return [
        message.model_dump(exclude={"images"}, exclude_unset=True)
        | ({"content": parts} if message.images or isinstance(message.content, list) else {})
        for message, parts in zip(messages, await _read_all(messages, media, read), strict=True)
    ]


async def _read_all(
    messages: Sequence[Message], media: MediaReader, read: Callable[[ContentPart, MediaReader], Awaitable[Read]]
) -> list[list[Read]]:
    parts = [list(_parts(message)) for message in messages]
    check_count(media.limits, sum(_is_media(part) for some in parts for part in some), "messages")
    results = iter(await gather(read(part, media) for some in parts for part in some))
    return [[next(results) for _ in some] for some in parts]


def _is_media(part: ContentPart) -> bool:
    return part.type not in (*TEXT_PARTS, "prompt_embeds")


def _parts(message: Message) -> Iterator[ContentPart]:
    """A message's parts. An earlier answer's pictures follow its text, and a drawing's empty text does not count."""
    if isinstance(message.content, list):
        yield from message.content
    elif message.content or (message.content is not None and not message.images):
        yield ContentPart(type="text", text=message.content)
    for url in message.images or ():
        yield ContentPart.model_validate({"type": "image_url", "image_url": {"url": url}})


async def _for_family(part: ContentPart, media: MediaReader, family: Family) -> Part:
    if part.type in IMAGE_PARTS:
        return await read_image(media, _address(part, "image_url"), "messages", family.picture_size)
    if part.type not in TEXT_PARTS:
        raise BadRequest(f"messages: this model reads text and image_url parts, not {part.type}", "messages")
    if not isinstance(text := getattr(part, part.type, part.text), str):
        raise BadRequest(f"messages: a part of type {part.type} has no text", "messages")
    return text


async def _for_vllm(part: ContentPart, media: MediaReader, family: Family) -> dict[str, object] | Attachment:
    """A part with its media fetched, and without its `uuid`, which could name another client's picture in the cache."""
    if part.type in (*TEXT_PARTS, *EMBEDDING_PARTS):
        return part.model_dump(exclude={"uuid"}, exclude_unset=True)
    if part.type in IMAGE_PARTS:
        image = await read_image(media, _address(part, "image_url"), "messages", family.picture_size)
        return Attachment(await media.work(lambda: np.asarray(image), memory=6 * image.width * image.height))
    if part.type == "video_url":
        if (url := _address(part, "video_url")).startswith(FRAME_LIST):
            return {"type": "video_url", "video_url": {"url": url}}
        data = await media.read(url, "messages", media.limits.video_bytes)
        check = partial(_checked_video, data, media.limits.video_seconds, family.reads_video_as_shown)
        return Attachment(np.frombuffer(await media.work(check, DECODER_BYTES + len(data)), np.uint8), is_video=True)
    if part.type not in SOUND_PARTS:
        raise BadRequest(f"messages: no model of this server reads parts of type {part.type}", "messages")
    data = await media.read(sound_address(part), "messages")
    url = await media.work(partial(_audio_url, data, media.limits.audio_seconds), memory=4 * len(data))
    return {"type": "audio_url", "audio_url": {"url": url}}


def _checked_video(data: bytes, longest: float, reads_video_as_shown: bool) -> bytes:
    if (video := Video(data)).seconds > longest:
        raise BadRequest(f"messages: the video is longer than the limit of {longest:g} seconds", "messages")
    if reads_video_as_shown:
        video.frames([0], most_pixels=64 * 64)  # one that cannot be decoded is refused here, at little cost
        return data
    return video.normalised_file()


def _audio_url(data: bytes, longest: float) -> str:
    check_clip(data, longest, "messages")
    return f"data:audio/wav;base64,{pybase64.b64encode_as_string(data)}"


def sound_address(part: ContentPart) -> str:
    return _address(part, "audio_url") if part.type == "audio_url" else as_data_url(_address(part, part.type, "data"))


def _address(part: ContentPart, name: str, key: str = "url") -> str:
    value = getattr(part, name, None)
    url = value.get(key) if isinstance(value, dict) else value
    if not isinstance(url, str):
        raise BadRequest(f"messages: a part of type {part.type} has no {key}", "messages")
    return url
