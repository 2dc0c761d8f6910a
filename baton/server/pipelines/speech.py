"""The way of a request for speech: choose the voice, cut the text, and have the pieces spoken in order."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError
from baton.models.speech import Caption, SpeechRequest
from baton.server.pipelines.catalog import check_context
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.languages import check_language, check_script
from baton.server.pipelines.markdown import origins_in, without_markdown
from baton.server.pipelines.script import Script
from baton.server.pipelines.sentences import split_text
from baton.server.pipelines.speech_calls import Sounds, synthesise, vocode
from baton.server.pipelines.voices import choose_voice
from baton.server.schemas import Fields, SpeechBody, VoiceBody, pick_seeds
from baton.server.unread import IN_SPEECH, refuse_unread
from baton.stages.acoustic.client import Sound, SynthesiserClient, VocoderClient
from baton.tasks import Taker


@dataclass(frozen=True)
class _Piece:
    """Text that is spoken in one pass."""

    call: Sounds
    origins: Sequence[int]  # for each of its characters, and for its end, the place in the request's text


class SpeechPipeline:
    """One request's speech, of a text that may still be growing. `frames` and `finish_reason` are final after `run`."""

    def __init__(self, request: RequestContext, model: DeployedModel, body: VoiceBody, fields: Fields) -> None:
        assert model.family.speaker is not None
        self._request, self._model, self.body, self._fields = request, model, body, fields
        self._client: VocoderClient | SynthesiserClient = (
            model.client(VocoderClient) if model.has(VocoderClient) else model.client(SynthesiserClient)
        )
        self.speaker, [self.seed] = model.family.speaker, pick_seeds(body.seed, 1)
        self.input_tokens, self.frames, self.finish_reason = 0, 0, "stop"
        self.script = Script(self.speaker.sample_rate * body.speed)  # has the captions of all that `run` has yielded
        self._samples = self._planned = self._finished = 0  # the last two count pieces
        self._waiting: asyncio.Queue[_Piece | None] = asyncio.Queue()
        self._is_whole = False

    @classmethod
    async def admitted(
        cls, request: RequestContext, model: DeployedModel, body: VoiceBody, fields: Fields, characters: int
    ) -> "SpeechPipeline":
        """A speech of about so many characters, which has its place in the queue and its voice, but no text yet."""
        speech = cls(request, model, body, fields)
        refuse_unread(fields, {name: why for name, why in IN_SPEECH.items() if name not in speech.speaker.reads})
        request.admit(model, speech._client)
        await request.add_work(model, speech._client, characters)
        await speech._choose_voice()
        return speech

    @classmethod
    async def planned(
        cls, request: RequestContext, model: DeployedModel, body: SpeechBody, fields: Fields
    ) -> "SpeechPipeline":
        """The speech of a whole text."""
        speech = await cls.admitted(request, model, body, fields, len(body.input))
        if isinstance(speech._voice, str):
            await asyncio.to_thread(check_script, speech.speaker, speech._voice, body.input)
        await speech.add(body.input)
        speech.end_text()
        return speech

    async def add(self, text: str) -> None:
        """Has some more text spoken, after all that came before."""
        self._request.check("input", len(self.script.text) + len(text), "speech_characters")
        for piece in await asyncio.to_thread(self._plan, text):
            self._waiting.put_nowait(piece)
        self.script.text += text

    def end_text(self) -> None:
        self._is_whole = True
        self._waiting.put_nowait(None)

    async def _choose_voice(self) -> None:
        self._voice = voice = await choose_voice(self._request, self._model, self.speaker, self.body)
        name = voice if isinstance(voice, str) else None
        self._language = await asyncio.to_thread(check_language, self.speaker, name, self.body.language)
        if not isinstance(voice, str) and voice.text:
            self._fields = {**self._fields, "ref_text": voice.text}

    def _plan(self, text: str) -> list[_Piece]:
        """Cuts a text into pieces, and prepares the call for each."""
        spoken = text if self.speaker.reads_markdown else without_markdown(text)
        origins = range(len(text) + 1) if spoken == text else origins_in(text, spoken)
        pieces, before, end = [], len(self.script.text), 0
        for part in filter(str.strip, split_text(spoken)):
            start = spoken.index(part, end)
            end = start + len(part)
            pieces.append(_Piece(self._call_for(part), [before + place for place in origins[start : end + 1]]))
        return pieces

    def _call_for(self, text: str) -> Sounds:
        voice, limit = self._voice, self.body.max_new_tokens or self.speaker.default_frames
        who, encoded = (voice, None) if isinstance(voice, str) else (voice.samples, voice.encoded)
        [seed], self._planned = pick_seeds(self.seed + self._planned, 1), self._planned + 1
        piece = SpeechRequest(text, who, seed, limit, self._fields, encoded, self._language)
        if isinstance(self._client, SynthesiserClient):
            self.input_tokens += len(text)
            return synthesise(self._request, self._client, piece)
        utterance = self._model.family.plan_speech(piece)
        check_context(self._model, len(utterance.prompt) + 1, "The voice, the text and a frame need")
        self.input_tokens += len(utterance.prompt)
        return vocode(self._request, self._client, utterance)

    async def run(self) -> AsyncGenerator[bytes, None]:
        """Yields 16-bit samples. One piece is made ahead and no more, so a slow listener costs two pieces' memory."""
        begun = deque[tuple[_Piece, Taker[Sound]]]()
        next_piece = asyncio.create_task(self._begin_next(begun))
        try:
            while self.finish_reason == "stop" and (begun or await next_piece):
                piece, sounds = begun[0]
                sound = await self._next_sound(sounds)
                is_newest = len(begun) == 1 and next_piece.done() and next_piece.result()  # none is asked for after it
                if is_newest:  # only now, so that the next does not delay this one's first sound
                    next_piece = asyncio.create_task(self._begin_next(begun))
                if sound.finish_reason:
                    begun.popleft()
                    self._finished += 1
                if pcm := self._within_budget(sound):
                    self._note(piece, sound, len(pcm) // 2)
                    yield pcm
                if sound.finish_reason == "length" and self.finish_reason == "stop":
                    raise ApiError(
                        "The speech reached the model's limit for one pass before its end, so it is incomplete. "
                        "Send shorter text, or try another seed.",
                        code="speech_too_long",
                    )
        finally:
            self._request.usage["input_tokens"] += self.input_tokens
            next_piece.cancel()
            for _, sounds in begun:
                sounds.cancel()

    async def _begin_next(self, begun: deque[tuple[_Piece, Taker[Sound]]]) -> bool:
        """Begins the next piece once there is one, or returns False.

        Its sounds are taken off Ray at once: its streams have no back-pressure, and its object store is everyone's.
        """
        if piece := await self._waiting.get():
            begun.append((piece, Taker(piece.call)))
        return piece is not None

    async def _next_sound(self, sounds: Taker[Sound]) -> Sound:
        asked = time.monotonic()
        if not (entry := await sounds.next_entry()):
            raise ApiError("The acoustic stage ended before the speech did.")
        self._request.add_phases(_as_waited_for(entry[0].seconds, time.monotonic() - asked))
        return entry[0]

    def _within_budget(self, sound: Sound) -> bytes:
        """Cuts a sound at the client's `max_new_tokens`, which counts over all pieces."""
        budget, frame_bytes = self.body.max_new_tokens, 2 * self.speaker.frame_samples
        pcm = sound.pcm if budget is None else sound.pcm[: (budget - self.frames) * frame_bytes]
        self.frames += len(pcm) // frame_bytes
        is_last = self._is_whole and self._finished == self._planned
        if self.frames == budget and not (is_last and pcm == sound.pcm and sound.finish_reason == "stop"):
            self.finish_reason = "length"
        return pcm

    def _note(self, piece: _Piece, sound: Sound, samples: int) -> None:
        """Counts the samples that the client gets of a sound, and adds their captions: the model's, or the piece."""
        self._request.mark_first("audio")
        milliseconds = round(1000 * samples / self.speaker.sample_rate)
        self._request.usage.update(
            output_tokens=samples // self.speaker.frame_samples, speech_milliseconds=milliseconds
        )
        whole = [Caption(0, len(piece.origins) - 1, 0, samples)]
        for first, end, start, stop in whole if sound.captions is None else sound.captions:
            if first < end and start < samples:
                characters = piece.origins[first], min(piece.origins[end - 1] + 1, piece.origins[-1])
                times = self._samples + start, self._samples + min(stop, samples)
                self.script.captions.append(Caption(*characters, *times))
        self._samples += samples


def _as_waited_for(seconds: Mapping[str, float], waited: float) -> dict[str, float]:
    """A sound's phases. Its time in a queue counts only as far as the listener waited, and not while it was ahead."""
    return {phase: min(spent, waited) if phase == "queue" else spent for phase, spent in seconds.items()}
