"""The way of a request for speech: choose the voice, cut the text, and have the pieces spoken in order."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError
from baton.models.sound.voices import Clip
from baton.models.speech import SpeechRequest, Utterance
from baton.server.pipelines.catalog import check_context
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.languages import check_language, check_script
from baton.server.pipelines.markdown import without_markdown
from baton.server.pipelines.sentences import split_text
from baton.server.pipelines.voices import choose_voice
from baton.server.schemas import Fields, SpeechBody, pick_seeds
from baton.server.unread import IN_SPEECH, refuse_unread
from baton.stages.acoustic.client import Sound, SynthesiserClient, VocoderClient

Sounds = AsyncGenerator[Sound, None]


class SpeechPipeline:
    """One request's speech. `frames` and `finish_reason` are final once `run` has ended."""

    def __init__(self, request: RequestContext, model: DeployedModel, body: SpeechBody) -> None:
        assert model.family.speaker is not None
        self._request, self._model, self._body, self.speaker = request, model, body, model.family.speaker
        self.frames, self.finish_reason = 0, "stop"

    @classmethod
    async def planned(
        cls, request: RequestContext, model: DeployedModel, body: SpeechBody, fields: Fields
    ) -> "SpeechPipeline":
        client = model.client(VocoderClient) if model.has(VocoderClient) else model.client(SynthesiserClient)
        speech = cls(request, model, body)
        refuse_unread(fields, {name: why for name, why in IN_SPEECH.items() if name not in speech.speaker.reads})
        request.admit(model, client)
        await request.add_work(model, client, len(body.input))
        await asyncio.to_thread(speech._plan, client, await choose_voice(request, model, speech.speaker, body), fields)
        return speech

    def _plan(self, client: VocoderClient | SynthesiserClient, voice: str | Clip, fields: Fields) -> None:
        """Cuts the text into pieces, and prepares the call for each."""
        request, model, body = self._request, self._model, self._body
        language = check_language(self.speaker, voice if isinstance(voice, str) else None, body.language)
        if isinstance(voice, str):
            check_script(self.speaker, voice, body.input)
        elif voice.text:
            fields = {**fields, "ref_text": voice.text}
        text = body.input if self.speaker.reads_markdown else without_markdown(body.input)
        texts, limit = split_text(text), body.max_new_tokens or self.speaker.default_frames
        self.seeds = pick_seeds(body.seed, len(texts))
        who, encoded = (voice, None) if isinstance(voice, str) else (voice.samples, voice.encoded)
        pieces = [
            SpeechRequest(text, who, seed, limit, fields, encoded, language)
            for text, seed in zip(texts, self.seeds, strict=True)
        ]
        if isinstance(client, SynthesiserClient):
            self.input_tokens = sum(map(len, texts))
            self._calls = [_synthesise(request, client, piece) for piece in pieces]
        else:
            utterances = [model.family.plan_speech(piece) for piece in pieces]
            check_context(model, max(len(one.prompt) for one in utterances) + 1, "The voice, the text and a frame need")
            self.input_tokens = sum(len(one.prompt) for one in utterances)
            self._calls = [_vocode(request, client, utterance) for utterance in utterances]

    async def run(self) -> AsyncGenerator[bytes, None]:
        """Yields 16-bit samples. One piece is made ahead and no more, so a slow listener costs two pieces' memory."""
        waiting, begun = deque(self._calls), deque[_Piece]()
        usage = self._request.usage
        usage["input_tokens"] += self.input_tokens
        try:
            begun.append(_Piece(waiting.popleft()))
            while begun and self.finish_reason == "stop":
                asked = time.monotonic()
                sound = await begun[0].next_sound()
                self._request.add_phases(_as_waited_for(sound.seconds, time.monotonic() - asked))
                if waiting and len(begun) == 1:  # only now, so that it does not delay the first sound
                    begun.append(_Piece(waiting.popleft()))
                if sound.finish_reason:
                    begun.popleft()
                if pcm := self._within_budget(sound, is_last=not begun):
                    self._request.mark_first("audio")
                    usage["output_tokens"] += len(pcm) // (2 * self.speaker.frame_samples)
                    usage["speech_milliseconds"] += round(500 * len(pcm) / self.speaker.sample_rate)
                    yield pcm
                if sound.finish_reason == "length" and self.finish_reason == "stop":
                    raise ApiError(
                        "The speech reached the model's limit for one pass before its end, so it is incomplete. "
                        "Send shorter text, or try another seed.",
                        code="speech_too_long",
                    )
        finally:
            for piece in begun:
                piece.task.cancel()

    def _within_budget(self, sound: Sound, is_last: bool) -> bytes:
        """Cuts a sound at the client's `max_new_tokens`, which counts over all pieces."""
        budget, frame_bytes = self._body.max_new_tokens, 2 * self.speaker.frame_samples
        pcm = sound.pcm if budget is None else sound.pcm[: (budget - self.frames) * frame_bytes]
        self.frames += len(pcm) // frame_bytes
        if self.frames == budget and not (is_last and pcm == sound.pcm and sound.finish_reason == "stop"):
            self.finish_reason = "length"
        return pcm


def _as_waited_for(seconds: Mapping[str, float], waited: float) -> dict[str, float]:
    """A sound's phases. Its time in a queue counts only as far as the listener waited, and not while it was ahead."""
    return {phase: min(spent, waited) if phase == "queue" else spent for phase, spent in seconds.items()}


class _Piece:
    """Takes a call's sounds off Ray at once: its streams have no back-pressure, and its object store is everyone's."""

    def __init__(self, call: Sounds) -> None:
        self._sounds: asyncio.Queue[Sound | Exception] = asyncio.Queue()
        self.task = asyncio.create_task(self._collect(call))

    async def next_sound(self) -> Sound:
        if isinstance(sound := await self._sounds.get(), Exception):
            raise sound
        return sound

    async def _collect(self, call: Sounds) -> None:
        try:
            async with aclosing(call):
                async for sound in call:
                    self._sounds.put_nowait(sound)
                    if sound.finish_reason:
                        return
            raise ApiError("The acoustic stage ended before the speech did.")
        except Exception as error:
            self._sounds.put_nowait(error)


async def _vocode(request: RequestContext, client: VocoderClient, utterance: Utterance) -> Sounds:
    """Yields an utterance's sounds. After a replica's death, it goes on from its last frame."""
    utterance = replace(utterance, prompt=utterance.prompt.salted(request.salt))
    async with aclosing(request.with_retries(lambda: client.speak(utterance), resumes=True)) as sounds:
        async for sound in sounds:
            spoken = [codes for codes in (utterance.spoken, sound.codes) if codes is not None]
            utterance = replace(utterance, spoken=np.concatenate(spoken))
            yield sound


async def _synthesise(request: RequestContext, client: SynthesiserClient, piece: SpeechRequest) -> Sounds:
    """Yields a piece's sounds. After a replica's death it begins again, and drops the bytes that were heard."""
    heard = to_drop = 0

    def begin() -> Sounds:
        nonlocal to_drop
        to_drop = heard
        return client.speak(piece)

    async with aclosing(request.with_retries(begin, resumes=True)) as sounds:
        async for sound in sounds:
            pcm, to_drop = sound.pcm[to_drop:], max(0, to_drop - len(sound.pcm))
            heard += len(pcm)
            yield replace(sound, pcm=pcm)
