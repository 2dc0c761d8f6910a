"""The user's side of a session: its sound becomes turns, and each turn an item with a transcript."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import numpy as np
import pybase64

from baton.errors import ApiError, BadRequest
from baton.models.transcription import PIECE_SECONDS, SAMPLE_RATE
from baton.server.errors import body_of
from baton.server.media.microphone import PER_MILLISECOND, Change, Decoder, Microphone
from baton.server.pipelines.catalog import TRANSCRIBE
from baton.server.pipelines.transcription import TranscriptionPipeline
from baton.server.routes.items import Item, Part, new_id
from baton.server.routes.realtime.connection import Connection
from baton.server.routes.realtime.conversation import Conversation
from baton.server.routes.realtime.settings import AudioFormat, Settings

TRANSCRIPTION = "conversation.item.input_audio_transcription"
SAMPLE_BYTES = 4
Transcribing = asyncio.Task[TranscriptionPipeline | ApiError]


class Listener:
    def __init__(
        self,
        connection: Connection,
        conversation: Conversation,
        on_speech: Callable[[], Awaitable[None]],
        on_turn: Callable[[Item], None],
    ) -> None:
        """`on_speech` is called when it detects the start of a turn, and `on_turn` at its end."""
        self._connection, self._conversation, self._emit = connection, conversation, connection.emit
        self._on_speech, self._on_turn = on_speech, on_turn
        self.microphone = Microphone()
        self._decoder: tuple[AudioFormat, Decoder] | None = None
        self._held = connection.context.held.enter_context(ExitStack())  # the microphone's bytes
        self._turn_id = new_id("item")
        self._early: Transcribing | None = None  # begun in a pause that may turn out to end the turn
        self._pending: set[asyncio.Task[None]] = set()  # each gives an item its transcript

    async def append(self, audio: str, settings: Settings) -> None:
        context, microphone, source = self._connection.context, self.microphone, settings.audio.input
        if microphone.end - microphone.start > (longest := context.limits.audio_seconds) * SAMPLE_RATE:
            raise BadRequest(f"audio: the buffer is at its limit of {longest:g} seconds; commit or clear it", "audio")
        if not self._decoder or self._decoder[0] != source.format:
            self._decoder = source.format, Decoder(source.format.name, source.format.true_rate)
        decoder, detection = self._decoder[1], source.turn_detection.detection if source.turn_detection else None
        changes = await context.media.work(lambda: microphone.hear(decoder.decode(_bytes_of(audio)), detection), 0)
        for change in changes:
            await self._follow(change, settings)
        self._held.close()
        self._held.enter_context(context.holding_bytes(SAMPLE_BYTES * (microphone.end - microphone.start)))

    async def commit(self, settings: Settings) -> None:
        if not len(samples := self.clear()):
            raise BadRequest("There is no audio to commit.", code="input_audio_buffer_commit_empty")
        await self._end_turn(self._transcribe(samples, settings))

    def clear(self) -> np.ndarray:
        self._drop_early()
        self._held.close()
        return self.microphone.take()

    async def add(self, item: Item, after: str | None, settings: Settings) -> None:
        """Adds an item that the client has made, and transcribes the sound in it that has no transcript."""
        parts, format = item.content if isinstance(item.content, list) else [], settings.audio.input.format
        unheard = {index: part.audio for index, part in enumerate(parts) if part.audio and part.is_unheard}
        self._connection.context.check("item", len(unheard), "media_items")
        sounds = await self._connection.context.media.work(
            lambda: {
                index: Decoder(format.name, format.true_rate).decode(_bytes_of(one)) for index, one in unheard.items()
            },
            0,
        )
        self._conversation.insert(item, after)
        for part in parts:
            part.audio = None
        await self._announce(item, {index: self._transcribe(one, settings) for index, one in sounds.items()})

    async def until_transcribed(self) -> None:
        """Waits for the transcripts that are under way now."""
        if self._pending:
            await asyncio.wait(self._pending)

    async def _follow(self, change: Change, settings: Settings) -> None:
        milliseconds = change.sample // PER_MILLISECOND
        if change.kind == "started":
            await self._emit("input_audio_buffer.speech_started", audio_start_ms=milliseconds, item_id=self._turn_id)
            await self._on_speech()
        elif change.samples is None:
            self._drop_early()
        elif change.kind == "paused":
            is_short = len(change.samples) <= PIECE_SECONDS * SAMPLE_RATE  # or each pause would cost more than the last
            if is_short and not self._connection.context.is_rationed:
                self._early = self._transcribe(change.samples, settings)
        else:
            await self._emit("input_audio_buffer.speech_stopped", audio_end_ms=milliseconds, item_id=self._turn_id)
            early, self._early = self._early, None
            if not early or (early.done() and isinstance(early.result(), ApiError)):
                early = self._transcribe(change.samples, settings)
            self._on_turn(await self._end_turn(early))

    def _drop_early(self) -> None:
        if self._early:
            self._early.cancel()
        self._early = None

    async def _end_turn(self, transcribing: Transcribing) -> Item:
        item = Item(id=self._turn_id, status="completed", role="user", content=[Part(type="input_audio")])
        self._turn_id, before = new_id("item"), self._conversation.id_before(item)
        self._conversation.insert(item)
        await self._emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=before)
        await self._announce(item, {0: transcribing})
        return item

    async def _announce(self, item: Item, transcripts: dict[int, Transcribing]) -> None:
        await self._conversation.announce("added", item)
        await self._conversation.announce("done", item)
        for index, transcribing in transcripts.items():
            self._pending.add(task := self._connection.start(self._tell(item, index, transcribing)))
            task.add_done_callback(self._pending.discard)

    def _transcribe(self, samples: np.ndarray, settings: Settings) -> Transcribing:
        async def run() -> TranscriptionPipeline | ApiError:
            try:
                with self._connection.new_request() as request:
                    model = self._connection.catalog.choose(settings.listener, TRANSCRIBE)
                    transcript = TranscriptionPipeline(request, model, settings.audio.input.transcription)
                    await transcript.take([samples])
                    await transcript.finish()
                    return transcript
            except ApiError as error:
                return error

        return self._connection.start(run())

    async def _tell(self, item: Item, index: int, transcribing: Transcribing) -> None:
        place = {"item_id": item.id, "content_index": index}
        if isinstance(transcript := await transcribing, ApiError):
            return await self._emit(f"{TRANSCRIPTION}.failed", **place, error=body_of(transcript))
        assert isinstance(item.content, list)
        item.content[index].transcript = transcript.text
        if transcript.text:
            await self._emit(f"{TRANSCRIPTION}.delta", **place, delta=transcript.text)
        usage = {"type": "duration", "seconds": round(transcript.seconds, 3)}
        await self._emit(f"{TRANSCRIPTION}.completed", **place, transcript=transcript.text, usage=usage)


def _bytes_of(audio: str) -> bytes:
    try:
        return pybase64.b64decode(audio, validate=True)
    except ValueError:
        raise BadRequest("audio: this is not valid base64", "audio") from None
