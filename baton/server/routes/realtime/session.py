"""What a session does for each of its client's events."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from pydantic import BaseModel, Field

from baton.errors import ApiError, BadRequest, renaming_fields
from baton.server.pipelines.catalog import CHAT, SPEAK, TRANSCRIBE, engine_facts
from baton.server.pipelines.languages import code_among
from baton.server.pipelines.voices import voice_called
from baton.server.routes.items import Item, new_id
from baton.server.routes.realtime.answer import Answer
from baton.server.routes.realtime.conversation import Conversation, only_part, shown
from baton.server.routes.realtime.listener import Connection, Listener
from baton.server.routes.realtime.settings import Settings
from baton.validation import parse_fields

OF_A_RESPONSE = {"conversation", "input", "metadata"}


class ClientEvent(BaseModel):
    """The fields of all the kinds of event."""

    type: str
    session: dict[str, Any] | None = None
    audio: str | None = None
    item: Item | None = None
    item_id: str | None = None
    previous_item_id: str | None = None
    audio_end_ms: int | None = Field(default=None, ge=0, lt=2**53)
    response: dict[str, Any] = {}
    response_id: str | None = None

    def required(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise BadRequest(f"{name}: Field required", name)
        return value


class ResponseOptions(BaseModel):
    conversation: str = "auto"
    input: list[dict[str, Any]] | None = None
    metadata: dict[str, str] | None = None


class Session:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.id, self._connection, self._emit = new_id("sess"), connection, connection.emit
        self._settings = self._checked(settings)
        self._conversation = Conversation(connection.context, connection.emit)
        self._listener = Listener(connection, self._conversation, self._interrupt, self._answer_turn)
        self._answer: Answer | None = None  # that is under way
        self._answering: asyncio.Task[None] | None = None
        self._cancelled = asyncio.Future[str]()  # gets the reason
        self._is_owed_an_answer = False
        self._held: dict[str | None, ExitStack] = {}  # the bytes of the client's items, by their ids

    async def announce(self, step: str) -> None:
        described = self._settings.model_dump(exclude={"prompt"})
        await self._emit(f"session.{step}", session={"object": "realtime.session", "id": self.id, **described})

    async def handle(self, fields: Mapping[str, Any], size: int) -> None:
        """Does what an event of so many bytes asks for, or raises."""
        event = parse_fields(ClientEvent, fields)
        match event.type:
            case "session.update":
                self._settings = self._checked(self._changed(event.required("session"), "session"))
                await self.announce("updated")
            case "input_audio_buffer.append":
                await self._listener.append(event.required("audio"), self._settings)
            case "input_audio_buffer.commit":
                await self._listener.commit(self._settings)
            case "input_audio_buffer.clear":
                self._listener.clear()
                await self._emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                await self._add(event.required("item"), event.previous_item_id, size)
            case "conversation.item.retrieve":
                await self._emit("conversation.item.retrieved", item=shown(self._conversation.find(event.item_id)))
            case "conversation.item.delete":
                self._conversation.delete(event.required("item_id"))
                self._held.pop(event.item_id, ExitStack()).close()
                await self._emit("conversation.item.deleted", item_id=event.item_id)
            case "conversation.item.truncate":
                await self._truncate(event.required("item_id"), event.required("audio_end_ms"))
            case "response.create":
                self._begin_answer(event.response)
            case "response.cancel":
                if not self._answer or event.response_id not in (None, self._answer.id):
                    raise BadRequest("There is no such response under way.", code="response_cancel_not_active")
                await self._cancel("client_cancelled")
            case _:
                raise BadRequest(f"type: this server knows no event {event.type[:80]!r}", "type", "invalid_event")

    def _changed(self, changes: Mapping[str, Any], param: str) -> Settings:
        self._connection.context.check(param, len(str(changes)), "option_characters")
        settings = self._settings.changed({key: changes[key] for key in changes.keys() - {"id", "object"}}, param)
        self._connection.context.check(param, len(settings.model_dump_json()), "option_characters")
        return settings

    def _checked(self, settings: Settings) -> Settings:
        """Raises for a model, a language or a voice that is named and is not here."""
        catalog = self._connection.catalog
        if settings.type == "realtime":
            catalog.choose(settings.model, CHAT)
        with renaming_fields({name: f"session.audio.input.transcription.{name}" for name in ("model", "language")}):
            if (listener := catalog.first_able(settings.listener, TRANSCRIBE)) and listener.clients:
                code_among(engine_facts(listener).languages, settings.audio.input.transcription.asked_language)
        with renaming_fields({"model": "session.speech_model", "voice": "session.audio.output.voice"}):
            if (voice := settings.audio.output.voice) and (speaker := catalog.first_able(settings.speech_model, SPEAK)):
                voice_called(voice, speaker)
        return settings

    async def _add(self, item: Item, after: str | None, size: int) -> None:
        item.id, item.status = item.id or new_id("item"), "completed"
        with ExitStack() as held:
            held.enter_context(self._connection.context.holding_bytes(size))
            await self._listener.add(item, after, self._settings)
            self._held[item.id] = self._connection.context.held.enter_context(held.pop_all())

    async def _truncate(self, item_id: str, milliseconds: int) -> None:
        if self._conversation.find(item_id).status == "in_progress":
            await self._cancel("client_cancelled")
        self._conversation.truncate(item_id, milliseconds / 1000)
        await self._emit("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=milliseconds)

    async def _interrupt(self) -> None:
        if (detection := self._settings.audio.input.turn_detection) and detection.interrupt_response:
            await self._cancel("turn_detected")

    async def _answer_turn(self, item: Item) -> None:
        """Answers a turn that has ended, unless it was only noise, or the user has gone on."""
        await self._until_transcribed()
        self._is_owed_an_answer |= bool(only_part(item).transcript)
        while self._answering:
            await asyncio.wait([self._answering])
        detection = self._settings.audio.input.turn_detection
        is_wanted = self._settings.type == "realtime" and detection and detection.create_response
        if is_wanted and self._is_owed_an_answer and not self._listener.microphone.is_speaking:
            self._begin_answer({})

    async def _until_transcribed(self) -> None:
        if self._listener.pending:
            await asyncio.wait(self._listener.pending)

    def _begin_answer(self, asked: Mapping[str, Any]) -> None:
        if self._settings.type == "transcription":
            raise BadRequest("type: a session of the type transcription has no responses", "type")
        if self._answer:
            raise BadRequest(
                "A response is under way. Wait for it, or cancel it.", code="conversation_already_has_active_response"
            )
        options = parse_fields(ResponseOptions, asked)
        settings = self._changed(
            {key: asked[key] for key in asked.keys() - OF_A_RESPONSE if asked[key] is not None}, "response"
        )
        history = list(self._conversation.items) if options.input is None else list(map(self._item_of, options.input))
        conversation = None if options.conversation == "none" else self._conversation
        self._answer, self._cancelled = Answer(settings, conversation, options.metadata, self._emit), asyncio.Future()
        self._is_owed_an_answer &= conversation is None
        self._answering = self._connection.start(self._see_through(self._answer, history))

    def _item_of(self, given: dict[str, Any]) -> Item:
        if given.get("type") == "item_reference":
            return self._conversation.find(given.get("id"), "response.input")
        item = parse_fields(Item, given)
        if isinstance(item.content, list) and any(part.audio and not part.transcript for part in item.content):
            raise BadRequest(
                "response.input: add sound to the conversation first, and refer to its item", "response.input"
            )
        return item

    async def _see_through(self, answer: Answer, history: Sequence[Item]) -> None:
        """Runs an answer until it ends, fails or is cancelled, and tells the client which."""
        await answer.begin()
        work = self._connection.start(self._run(answer, history))
        ends: list[asyncio.Future[Any]] = [work, self._cancelled]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        await asyncio.wait([work])
        await answer.end(self._cancelled.result() if work.cancelled() else work.result())
        self._answer = self._answering = None

    async def _run(self, answer: Answer, history: Sequence[Item]) -> ApiError | None:
        await self._until_transcribed()
        try:
            with self._connection.new_request() as request:
                await answer.run(request, self._connection.catalog, [item for item in history if _has_content(item)])
        except ApiError as error:
            return error
        return None

    async def _cancel(self, reason: str) -> None:
        if self._answering:
            if not self._cancelled.done():
                self._cancelled.set_result(reason)
            await asyncio.wait([self._answering])


def _has_content(item: Item) -> bool:
    """False for a turn without words, an answer of which nothing was heard, and a call that was cut off."""
    if isinstance(item.content, list):
        return any(part.words or part.image_url for part in item.content)
    return item.status != "incomplete"
