"""A user's own voices, which the configuration names by their clips."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from baton.config import VoiceConfig
from baton.errors import BadRequest, StartError
from baton.models.sound.clips import decode_clip
from baton.models.speech import Encoded, Speaker


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    text: str = ""
    encoded: Encoded | None = None


def read_voices(voices: Mapping[str, VoiceConfig], speaker: Speaker | None) -> dict[str, Clip]:
    """Decodes each voice's clip. Their names are in lower case, as are those that requests are compared with."""
    clips: dict[str, Clip] = {}
    for name, voice in voices.items():
        if speaker is None or speaker.clip_seconds is None:
            raise StartError("This model cannot clone a voice, so it cannot honour the option voices")
        if name.lower() in (*speaker.voices, *clips):
            raise StartError(f"voices.{name}: the model has a voice of that name already")
        if voice.text and "ref_text" not in speaker.reads:
            raise StartError(f"voices.{name}.text: this model clones a voice from its clip alone")
        try:
            content = voice.clip.expanduser().read_bytes()
            samples = decode_clip(content, speaker.sample_rate, speaker.clip_seconds, f"voices.{name}")
        except OSError as error:
            raise StartError(f"voices.{name}: cannot read {voice.clip}: {error.strerror}") from None
        except BadRequest as error:
            raise StartError(error.message) from None
        clips[name.lower()] = Clip(samples, voice.text)
    return clips
