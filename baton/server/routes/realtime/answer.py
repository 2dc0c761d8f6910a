"""One response of a session: a chat over the conversation so far, spoken or written, and the events that tell of it."""

import base64
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from baton.errors import ApiError, BadRequest, renaming_fields
from baton.server.errors import body_of
from baton.server.pipelines import conversation as chats
from baton.server.pipelines.catalog import CHAT, READ_MEDIA, Catalog
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.deltas import CallDelta, ChatStream, Delta, begin_chat
from baton.server.pipelines.sound_files import encoded
from baton.server.pipelines.speech import SpeechPipeline
from baton.server.pipelines.spoken import speak_along
from baton.server.routes.chat_audio import admit_voice
from baton.server.routes.items import Item, Part, messages_of, new_id, reasoning_fields, tool_fields
from baton.server.routes.realtime.conversation import Conversation, Emit, only_part, shown
from baton.server.routes.realtime.settings import Settings
from baton.server.schemas import ChatBody
from baton.validation import parse_fields

LONGEST_DELTA = 48_000  # bytes; some clients take no message of a megabyte


def voice_fields(settings: Settings) -> dict[str, Any]:
    """The fields of a request for speech that sounds as a session's does."""
    output, seed = settings.audio.output, (settings.model_extra or {}).get("seed")
    own = output.model_dump(exclude={"format"})
    return {"seed": seed, **own, "model": settings.speech_model, "sample_rate": output.format.true_rate}


class Answer:
    def __init__(self, settings: Settings, conversation: Conversation | None, metadata: object, emit: Emit) -> None:
        """Its items join `conversation`, if there is one."""
        self.id, self._settings, self._conversation, self._emit = new_id("resp"), settings, conversation, emit
        self._metadata = metadata
        self._items: list[Item] = []
        self._message: Item | None = None
        self._calls: dict[int, Item] = {}
        self._chat: ChatStream | None = None
        self._speech: SpeechPipeline | None = None
        self._text_name = "output_audio_transcript" if settings.speaks else "output_text"

    @property
    def joins_the_conversation(self) -> bool:
        return self._conversation is not None

    @property
    def has_said_anything(self) -> bool:
        return bool(self._message and only_part(self._message).words)

    async def begin(self) -> None:
        await self._emit("response.created", response=self._described("in_progress"))

    async def run(self, request: RequestContext, catalog: Catalog, history: Sequence[Item]) -> None:
        async with aclosing(await self._outputs(request, catalog, history)) as outputs:
            async for output in outputs:
                if isinstance(output, bytes):
                    await self._add_sound(output)
                    continue
                if output.content:
                    await self._add_text(output.content)
                for call in output.tool_calls or ():
                    await self._add_call(call)

    async def end(self, cause: str | ApiError | None) -> None:
        """Closes the items, and the response. `cause` is why it was cancelled or has failed, if it was or has."""
        details: dict[str, Any] | None = None
        if isinstance(cause, ApiError):
            details = {"type": "failed", "error": body_of(cause)}
        elif cause:
            details = {"type": "cancelled", "reason": cause}
        elif self._chat and self._chat.finish_reason == "length":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        if cause and self._message and self._speech:  # what was written and never spoken has not been said
            only_part(self._message).transcript = self._speech.script.heard_by(float("inf"))
        for item in self._items:
            await self._close(item, is_whole=not details)
        await self._emit(
            "response.done", response=self._described(details["type"] if details else "completed", details)
        )

    async def _outputs(
        self, request: RequestContext, catalog: Catalog, history: Sequence[Item]
    ) -> AsyncGenerator[Delta | bytes, None]:
        settings = self._settings
        fields = {**(settings.model_extra or {}), "messages": messages_of(history, settings.instructions)}
        fields |= tool_fields(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        if settings.max_output_tokens != "inf":
            fields["max_completion_tokens"] = settings.max_output_tokens
        if not fields["messages"]:
            raise BadRequest("There is nothing to answer: the conversation is empty, and there are no instructions")
        body = parse_fields(ChatBody, fields)
        request.check("messages", chats.count_characters(body.messages), "prompt_characters")
        model = catalog.choose(settings.model, READ_MEDIA if chats.has_media(body.messages) else CHAT)
        request.model_name = model.config.served_name
        fields |= reasoning_fields(settings.reasoning, settings.model, model)
        if settings.speaks:
            with renaming_fields({"model": "speech_model"}):
                self._speech = await admit_voice(request, catalog, voice_fields(settings))
        self._chat = await begin_chat(request, model, body, fields, forgets=settings.truncation == "auto")
        if not self._speech:
            return self._chat.deltas()
        return speak_along(self._chat, self._speech, encoded(self._speech, settings.audio.output.format.name))

    async def _add_text(self, text: str) -> None:
        if not self._message:
            part = Part(type="output_audio", transcript="") if self._speech else Part(type="output_text", text="")
            self._message = message = Item(id=new_id("item"), role="assistant", content=[part])
            if self._conversation and self._speech:
                self._conversation.scripts[message.id] = self._speech.script
            await self._open(message)
            await self._about(message, "content_part.added", part=self._part(message))
        part = only_part(self._message)
        setattr(part, "transcript" if self._speech else "text", part.words + text)
        await self._about(self._message, f"{self._text_name}.delta", delta=text)

    async def _add_sound(self, sound: bytes) -> None:
        assert self._message is not None
        for start in range(0, len(sound), LONGEST_DELTA):
            delta = base64.b64encode(sound[start : start + LONGEST_DELTA]).decode()
            await self._about(self._message, "output_audio.delta", delta=delta)

    async def _add_call(self, call: CallDelta) -> None:
        if not (item := self._calls.get(call.index)):
            identity = {"id": new_id("item"), "call_id": call.id or new_id("call"), "name": call.function.name or ""}
            item = self._calls[call.index] = Item.model_validate({"type": "function_call", "arguments": "", **identity})
            await self._open(item)
        if delta := call.function.arguments:
            item.arguments = f"{item.arguments}{delta}"
            await self._about(item, "function_call_arguments.delta", delta=delta)

    async def _open(self, item: Item) -> None:
        item.status = "in_progress"
        if self._conversation:
            self._conversation.insert(item)
        self._items.append(item)
        await self._with_item("added", item)

    async def _close(self, item: Item, is_whole: bool) -> None:
        item.status = "completed" if is_whole else "incomplete"
        if item is self._message:
            part = self._part(item)
            if self._speech:
                await self._about(item, "output_audio.done")
            await self._about(item, f"{self._text_name}.done", **{name: part[name] for name in part.keys() - {"type"}})
            await self._about(item, "content_part.done", part=part)
        elif is_whole:  # a client would run the call
            item.arguments = item.arguments or "{}"
            await self._about(item, "function_call_arguments.done", name=item.name, arguments=item.arguments)
        await self._with_item("done", item)

    def _part(self, message: Item) -> dict[str, str]:
        words = only_part(message).words
        return {"type": "audio", "transcript": words} if self._speech else {"type": "text", "text": words}

    async def _with_item(self, step: str, item: Item) -> None:
        place = {"response_id": self.id, "output_index": self._items.index(item)}
        await self._emit(f"response.output_item.{step}", **place, item=shown(item))
        if self._conversation:
            await self._conversation.announce(step, item)

    async def _about(self, item: Item, step: str, **details: Any) -> None:
        place = {"response_id": self.id, "item_id": item.id, "output_index": self._items.index(item)}
        within = {"content_index": 0} if item is self._message else {"call_id": item.call_id}
        await self._emit(f"response.{step}", **place, **within, **details)

    def _described(self, status: str, details: dict[str, Any] | None = None) -> dict[str, Any]:
        read, written = (self._chat.usage.prompt_tokens, self._chat.usage.completion_tokens) if self._chat else (0, 0)
        frames = self._speech.frames if self._speech else 0
        usage = {
            "input_tokens": read,
            "output_tokens": written + frames,
            "total_tokens": read + written + frames,
            "input_token_details": {"text_tokens": read, "audio_tokens": 0, "cached_tokens": 0},
            "output_token_details": {"text_tokens": written, "audio_tokens": frames},
        }
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [shown(item) for item in self._items],
            "conversation_id": self._conversation.id if self._conversation else None,
            "output_modalities": ["audio" if self._settings.speaks else "text"],
            "max_output_tokens": self._settings.max_output_tokens,
            "metadata": self._metadata,
            "usage": None if status == "in_progress" else usage,
        }
