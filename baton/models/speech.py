"""What the gateway and the stages need to know about a model that speaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from baton.models.prompt import Prompt

Voice = str | np.ndarray
"""One of a speaker's voices, or a clip to clone: float32 mono at the speaker's rate."""

Encoded = Mapping[str, list[float] | list[list[int]]]
"""What the `encode_clip` of a family's class for vLLM makes of a clip, as nested lists of numbers."""

UTTERANCE_KEY, SPOKEN = "utterance", "spoken"  # in an engine request's `extra_args`
OPENAI_VOICES = (
    "alloy",
    "ash",
    "ballad",
    "cedar",
    "coral",
    "echo",
    "fable",
    "marin",
    "nova",
    "onyx",
    "sage",
    "shimmer",
    "verse",
)


def with_a_voice(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a request for speech, with a voice that every model answers to if they choose none."""
    return {**fields} if fields.keys() & {"voice", "speaker", "ref_audio"} else {**fields, "voice": OPENAI_VOICES[0]}


@dataclass(frozen=True)
class Speaker:
    voices: tuple[str, ...]
    aliases: Mapping[str, str]  # OpenAI's voice names
    sample_rate: int
    frame_samples: int
    default_frames: int = 4096  # the most for one piece of text, unless the client sets its own limit
    clip_seconds: tuple[float, float] | None = None  # the shortest and longest clip to clone, if it can clone
    languages: Mapping[str, str] = field(default_factory=dict)  # of each voice, as ISO 639 codes, where they are known
    reads_other_scripts: bool = True  # or else it would only name their letters
    reads_markdown: bool = True  # or else it gets the words alone, with line breaks only where a reader would pause
    default_voice: str | None = None  # for a request that names none; one that has a single voice needs no default
    any_voice_speaks: tuple[str, ...] = ()  # ISO 639 codes, for a model whose voices are not bound to a language
    encodes_clips_first: bool = False  # then planning gets every clip `encoded`, and not only a user's own voices
    reads: tuple[str, ...] = ()  # fields that are refused for other models, such as `ref_text`


@dataclass(frozen=True)
class SpeechRequest:
    """One piece of text, to be spoken in one pass."""

    text: str
    voice: Voice
    seed: int
    max_frames: int
    fields: Mapping[str, Any]  # all that the client sent, from which the family picks its own
    encoded: Encoded | None = None  # the clip, if the `ar` stage has encoded it already
    language: str | None = None  # the English name of the one that was asked for


class Caption(NamedTuple):
    """Some characters of a text, and the samples that speak them. Each range is from its start up to its end."""

    start_character: int
    end_character: int
    start_sample: int
    end_sample: int


@dataclass(frozen=True)
class Utterance:
    """Frames for the `ar` stage to write."""

    prompt: Prompt
    max_frames: int
    seed: int
    frame_codes: int
    stop_token: int
    options: Mapping[str, Any]  # reach the model's state as the request's `extra_args`
    spoken: np.ndarray | None = None  # [frames, codes] that a lost replica had written; the rest follow them
    lead_in: np.ndarray | None = None  # [frames, codes] that the codec decodes first, and whose sound is left out
