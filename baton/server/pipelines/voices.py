"""Which voice a request for speech means."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.models.sound.clips import decode_clip
from baton.models.sound.voices import Clip
from baton.models.speech import OPENAI_VOICES, Encoded, Speaker
from baton.server.pipelines.context import RequestContext
from baton.server.schemas import VoiceBody
from baton.stages.ar.client import ArClient


async def choose_voice(request: RequestContext, model: DeployedModel, speaker: Speaker, body: VoiceBody) -> str | Clip:
    """A voice's name, or a clip. OpenAI's clients must name a voice, so one of theirs may stand beside a clip."""
    name = (body.voice or "").lower()
    if not body.ref_audio:
        voice = voice_called(body.voice or "", model)
        return model.voices.get(voice, voice)
    if speaker.clip_seconds is None:
        raise BadRequest("ref_audio: this checkpoint has no audio encoder, so it cannot clone a voice", "ref_audio")
    if name and name not in OPENAI_VOICES:
        raise BadRequest(f"voice and ref_audio each say who speaks: leave out {body.voice!r}, or the clip", "voice")
    content = await request.media.read(body.ref_audio, "ref_audio")
    decode = partial(decode_clip, content, speaker.sample_rate, speaker.clip_seconds, "ref_audio")
    samples = await request.media.work(decode, len(content))
    clip = Clip(samples)
    return await _encoded(request, model, clip) if speaker.encodes_clips_first else clip


def voice_called(asked: str, model: DeployedModel) -> str:
    name, voices, speaker = asked.lower(), model.voice_names, model.family.speaker
    assert speaker is not None
    if name in model.voices:
        return name
    if not voices:
        raise BadRequest("This model only clones: send ref_audio, or give it `voices` in the configuration", "voice")
    default = voices[0] if len(voices) == 1 else speaker.default_voice
    if default and name in ("", "default") and name not in voices:
        return default
    if name in OPENAI_VOICES and not speaker.voices:
        return voices[0]
    if (voice := speaker.aliases.get(name, name)) not in voices:
        problem = f"there is none called {asked!r}" if name else "one is required"
        raise BadRequest(f"voice: {problem}. The voices are: {', '.join(voices)}", "voice")
    return voice


async def _encoded(request: RequestContext, model: DeployedModel, clip: Clip) -> Clip:
    async def call() -> AsyncGenerator[Encoded, None]:
        yield await model.client(ArClient).encode_clip(clip.samples)

    return replace(clip, encoded=await request.answer_of(call))
