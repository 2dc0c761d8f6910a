"""The way of a request for speech: choose the voice, cut the text, and have the pieces spoken in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from baton.errors import ApiError, BadRequest
from baton.models.speech import OPENAI_VOICES, Speaker, SpeechRequest, Utterance
from baton.server.media.clips import decode_clip
from baton.server.media.intake import MediaReader
from baton.server.pipelines.catalog import check_context
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.languages import check_language, check_script
from baton.server.pipelines.sentences import split_text
from baton.server.routes.bodies import Fields
from baton.server.schemas import SpeechBody, pick_seeds
from baton.stages.messages import Sound

Order = Utterance | SpeechRequest  # the second, for a model without an `ar` stage


class SpeechPipeline:
    """One request's speech. `frames`, `timings` and `finish_reason` are final once `run` has ended."""

    def __init__(
        self, visit: RequestContext, speaker: Speaker, utterances: Sequence[Order], budget: int | None
    ) -> None:
        self.speaker, self.utterances = speaker, utterances
        self.frames, self.finish_reason = 0, "stop"
        self.timings = visit.timings
        self.input_tokens = sum(len(one.prompt if isinstance(one, Utterance) else one.text) for one in utterances)
        self._visit, self._budget = visit, budget

    @classmethod
    async def of(cls, visit: RequestContext, body: SpeechBody, fields: Fields, intake: MediaReader) -> "SpeechPipeline":
        model, speaker = visit.model, visit.model.family.speaker
        assert speaker is not None
        voice, limit = await _voice(speaker, body, intake), body.max_new_tokens or speaker.default_frames

        def plan() -> Sequence[Order]:
            check_language(speaker, voice if isinstance(voice, str) else None, body.language)
            if isinstance(voice, str):
                check_script(speaker, voice, body.input)
            texts = split_text(body.input)
            pieces = zip(texts, pick_seeds(body.seed, len(texts)), strict=True)
            requests = [SpeechRequest(text, voice, seed, limit, fields) for text, seed in pieces]
            if model.family.synthesiser:
                return requests
            utterances = [model.family.plan_speech(request) for request in requests]
            check_context(model, max(len(one.prompt) for one in utterances) + 1, "The voice, the text and a frame need")
            return [replace(one, prompt=one.prompt.salted(visit.salt)) for one in utterances]

        return cls(visit, speaker, await asyncio.to_thread(plan), body.max_new_tokens)

    async def run(self) -> AsyncGenerator[bytes, None]:
        """16-bit samples. One piece is made ahead and no more, so a slow listener costs at most two pieces' memory."""
        waiting, begun = deque(self.utterances), deque[_Piece]()
        try:
            begun.append(_Piece(self._visit, waiting.popleft()))
            while begun and self.finish_reason == "stop":
                sound = await begun[0].next_sound()
                self.timings.add(sound.seconds)
                if waiting and len(begun) == 1:  # only now, so that it does not delay the first sound
                    begun.append(_Piece(self._visit, waiting.popleft()))
                if sound.finish_reason:
                    begun.popleft()
                if pcm := self._within_budget(sound, is_last=not begun):
                    self._visit.mark_first("audio")
                    yield pcm
                if sound.finish_reason == "length" and self.finish_reason == "stop":
                    raise ApiError(
                        "The speech reached the model's limit for one pass before its end, so it is incomplete. "
                        "Send shorter text, or try another seed.",
                        code="speech_too_long",
                    )
        finally:
            for piece in begun:
                piece.cancel()

    def _within_budget(self, sound: Sound, is_last: bool) -> bytes:
        """The client's `max_new_tokens` counts over all pieces."""
        frame_bytes = 2 * self.speaker.frame_samples
        pcm = sound.pcm if self._budget is None else sound.pcm[: (self._budget - self.frames) * frame_bytes]
        self.frames += len(pcm) // frame_bytes
        if self.frames == self._budget and not (is_last and pcm == sound.pcm and sound.finish_reason == "stop"):
            self.finish_reason = "length"
        return pcm


class _Piece:
    """Takes its sound off Ray at once: Ray's streams have no back-pressure, and its object store is everyone's."""

    def __init__(self, visit: RequestContext, utterance: Order) -> None:
        self._sounds: asyncio.Queue[Sound | Exception] = asyncio.Queue()
        self._task = asyncio.create_task(self._collect(visit, utterance))

    async def next_sound(self) -> Sound:
        if isinstance(sound := await self._sounds.get(), Exception):
            raise sound
        return sound

    def cancel(self) -> None:
        self._task.cancel()

    async def _collect(self, visit: RequestContext, utterance: Order) -> None:
        """After a replica's death, an utterance goes on from its last frame. A synthesiser begins again, unheard."""
        codes: list[np.ndarray] = []
        heard = repeated = 0

        def order() -> Order:
            nonlocal repeated
            if isinstance(utterance, Utterance):
                return replace(utterance, spoken=np.concatenate(codes)) if codes else utterance
            repeated = heard
            return utterance

        try:
            async with aclosing(visit.stream("acoustic", "speak", order, resumes=True)) as sounds:
                async for sound in sounds:
                    codes += [] if sound.codes is None else [sound.codes]
                    pcm, repeated = sound.pcm[repeated:], max(0, repeated - len(sound.pcm))
                    heard += len(pcm)
                    self._sounds.put_nowait(replace(sound, pcm=pcm))
                    if sound.finish_reason:
                        return
            raise ApiError("The acoustic stage ended before the speech did.")
        except Exception as error:
            self._sounds.put_nowait(error)


async def _voice(speaker: Speaker, body: SpeechBody, intake: MediaReader) -> str | np.ndarray:
    """A voice's name, or a clip. OpenAI's clients must name a voice, so one of theirs may stand beside a clip."""
    name = (body.voice or "").lower()
    if body.ref_audio:
        if speaker.clip_seconds is None:
            raise BadRequest("ref_audio: this checkpoint has no audio encoder, so it cannot clone a voice", "ref_audio")
        if name and name not in OPENAI_VOICES:
            raise BadRequest(f"voice and ref_audio each say who speaks: leave out {body.voice!r}, or the clip", "voice")
        clip = await intake.read(body.ref_audio, "ref_audio")
        return await asyncio.to_thread(decode_clip, clip, speaker.sample_rate, speaker.clip_seconds, "ref_audio")
    if not name and len(speaker.voices) == 1:
        return speaker.voices[0]
    if (voice := speaker.aliases.get(name, name)) not in speaker.voices:
        problem = f"there is none called {body.voice!r}" if name else "one is required"
        raise BadRequest(f"voice: {problem}. The voices are: {', '.join(speaker.voices)}", "voice")
    return voice
