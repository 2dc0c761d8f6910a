"""What a session does for each of its client's events."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from pydantic import BaseModel, Field

from baton.errors import BadRequest, renaming_fields
from baton.server.pipelines.catalog import CHAT, SPEAK, TRANSCRIBE, engine_facts
from baton.server.pipelines.languages import code_among
from baton.server.pipelines.voices import voice_called
from baton.server.routes.items import Item, new_id
from baton.server.routes.realtime.answer import Answer
from baton.server.routes.realtime.connection import Connection
from baton.server.routes.realtime.conversation import Conversation, shown
from baton.server.routes.realtime.listener import Listener
from baton.server.routes.realtime.responder import Responder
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
        self._listener = Listener(connection, self._conversation, self._interrupt, self._note_turn)
        self._responder = Responder(connection, self._listener.until_transcribed)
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
                if not (current := self._responder.current_id) or event.response_id not in (None, current):
                    raise BadRequest("There is no such response under way.", code="response_cancel_not_active")
                await self._responder.cancel("client_cancelled")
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
        if isinstance(item.content, list) and any(part.input_audio for part in item.content):
            raise BadRequest("item: send sound as a part's `audio`, in the session's format", "item")
        item.id, item.status = item.id or new_id("item"), "completed"
        with ExitStack() as held:
            held.enter_context(self._connection.context.holding_bytes(size))
            await self._listener.add(item, after, self._settings)
            self._held[item.id] = self._connection.context.held.enter_context(held.pop_all())

    async def _truncate(self, item_id: str, milliseconds: int) -> None:
        if self._conversation.find(item_id).status == "in_progress":
            await self._responder.cancel("client_cancelled")
        self._conversation.truncate(item_id, milliseconds / 1000)
        await self._emit("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=milliseconds)

    async def _interrupt(self) -> None:
        if (detection := self._settings.audio.input.turn_detection) and detection.interrupt_response:
            await self._responder.cancel("turn_detected")

    def _note_turn(self, item: Item) -> None:
        self._responder.unanswered.append(item)
        self._connection.start(self._answer_if_owed())

    async def _answer_if_owed(self) -> None:
        """Answers the turns that have ended, unless the user has gone on."""
        await self._listener.until_transcribed()
        await self._responder.until_idle()
        detection = self._settings.audio.input.turn_detection
        if not (self._settings.type == "realtime" and detection and detection.create_response):
            self._responder.unanswered.clear()
        elif self._responder.owes_an_answer and not self._listener.microphone.is_speaking:
            self._begin_answer({})

    def _begin_answer(self, asked: Mapping[str, Any]) -> None:
        if self._settings.type == "transcription":
            raise BadRequest("type: a session of the type transcription has no responses", "type")
        options = parse_fields(ResponseOptions, asked)
        changes = {key: value for key, value in asked.items() if key not in OF_A_RESPONSE and value is not None}
        history = list(self._conversation.items) if options.input is None else list(map(self._item_of, options.input))
        conversation = None if options.conversation == "none" else self._conversation
        answer = Answer(self._changed(changes, "response"), conversation, options.metadata, self._emit)
        self._responder.begin(answer, history)

    def _item_of(self, given: dict[str, Any]) -> Item:
        if given.get("type") == "item_reference":
            return self._conversation.find(given.get("id"), "response.input")
        item = parse_fields(Item, given)
        if isinstance(item.content, list) and any(part.is_unheard for part in item.content):
            raise BadRequest(
                "response.input: add sound to the conversation first, and refer to its item", "response.input"
            )
        return item
