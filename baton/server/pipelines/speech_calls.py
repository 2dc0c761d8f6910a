"""The call to the acoustic stage for one piece of speech, which goes on elsewhere if its replica dies."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from baton.models.speech import SpeechRequest, Utterance
from baton.server.pipelines.context import RequestContext
from baton.stages.acoustic.client import Sound, SynthesiserClient, VocoderClient

Sounds = AsyncGenerator[Sound, None]


async def vocode(request: RequestContext, client: VocoderClient, utterance: Utterance) -> Sounds:
    """Yields an utterance's sounds. After a replica's death, it goes on from its last frame."""
    utterance = replace(utterance, prompt=utterance.prompt.salted(request.salt))
    async with aclosing(request.with_retries(lambda: client.speak(utterance), resumes=True)) as sounds:
        async for sound in sounds:
            spoken = [codes for codes in (utterance.spoken, sound.codes) if codes is not None]
            utterance = replace(utterance, spoken=np.concatenate(spoken))
            yield sound
            if sound.finish_reason:
                return


async def synthesise(request: RequestContext, client: SynthesiserClient, piece: SpeechRequest) -> Sounds:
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
            yield replace(sound, pcm=pcm, captions=sound.captions if pcm == sound.pcm else None)
            if sound.finish_reason:
                return
