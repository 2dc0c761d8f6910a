"""How a request to Voxtral TTS becomes prompts."""

import math
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from pydantic import BaseModel, Field

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, token_values
from baton.models.family import EngineOptions, Family
from baton.models.prompt import Item, Prompt
from baton.models.speech import Speaker, SpeechRequest, Utterance
from baton.models.voxtral.sizes import LONGEST_CLIP_SECONDS, POSITIONS, Sizes
from baton.models.workloads import Workloads
from baton.validation import parse_fields

VOICE, CLIP, CODES = "voice", "clip", "codes"  # the last is a clip that has been encoded
ENCODER = r"audio_tokenizer\.(input_proj|encoder_blocks)\."
AR_ONLY = rf"layers\.|norm\.|mm_audio_embeddings\.|acoustic_transformer\.|{ENCODER}"
ACOUSTIC_ONLY = r"audio_tokenizer\.(decoder_blocks|output_proj|quantizer)\."
FRAME_TOKEN, STOP_TOKEN = 24, 2  # what the engine is told that it sampled

OPENAI_VOICES = {
    "alloy": "neutral_female",
    "ash": "casual_male",
    "ballad": "casual_male",
    "cedar": "neutral_male",
    "coral": "cheerful_female",
    "echo": "neutral_male",
    "fable": "casual_male",
    "marin": "casual_female",
    "nova": "cheerful_female",
    "onyx": "neutral_male",
    "sage": "neutral_female",
    "shimmer": "casual_female",
    "verse": "casual_male",
}


class SpeechFields(BaseModel):
    cfg_alpha: float = Field(default=1.2, ge=-100, le=100, allow_inf_nan=False)  # the solver's guidance scale


def can_clone(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has the codec's encoder, which cloning a voice needs."""
    return any(re.match(ENCODER, name) for name in checkpoint.shapes)


def language_of(voice: str) -> str:
    """A voice's language, from a name such as `fr_female`. The English voices are named for their manner instead."""
    return voice[:2] if re.match("[a-z]{2}_", voice) else "en"


def clip_item(samples: np.ndarray, sizes: Sizes) -> Item:
    """The item of a clip to clone. It has a position for each frame, and one for the frame that ends the clip."""
    return Item.of(CLIP, samples, length=math.ceil(len(samples) / sizes.codec.frame_samples) + 1)


class Voxtral(Family):
    title = "Voxtral TTS"
    engine_classes: ClassVar[Mapping[str, str]] = {"BatonVoxtral": "baton.models.voxtral.ar.model:VoxtralForSpeech"}
    vocoder = "baton.models.voxtral.vocoder:VoxtralVocoder"
    chats = False
    workloads = Workloads(
        whole={"voxtral-codec": "baton.models.voxtral.workload:decoding_pass"},
        widen="baton.models.voxtral.workload:widen",
        frames={"speech-frame": "baton.models.voxtral.workload:frame_weights"},
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.sizes = Sizes.read(checkpoint.read_json("params.json"))
        try:
            self._tokenizer = Tekkenizer.from_file(checkpoint.folder / "tekken.json")
            lengths = checkpoint.read_json("tekken.json")["audio"]["voice_num_audio_tokens"]
            self.voice_items = {
                name: Item.of(VOICE, np.array([index]), lengths[name]) for index, name in enumerate(self.sizes.voices)
            }
        except (OSError, ValueError, KeyError, AssertionError) as error:
            raise StartError(f"Cannot read {checkpoint.folder / 'tekken.json'}: {error!r}") from None
        self.speaker = Speaker(
            voices=self.sizes.voices,
            aliases={alias: voice for alias, voice in OPENAI_VOICES.items() if voice in self.sizes.voices},
            sample_rate=self.sizes.codec.sample_rate,
            frame_samples=self.sizes.codec.frame_samples,
            default_frames=2048,
            clip_seconds=(1, LONGEST_CLIP_SECONDS) if can_clone(checkpoint) else None,
            languages={voice: language_of(voice) for voice in self.sizes.voices},
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.has("params.json") and checkpoint.read_json("params.json").get("model_type") == "voxtral_tts"

    @classmethod
    def extra_files(cls, checkpoint: Checkpoint) -> Sequence[str]:
        return [voice_file(name) for name in Sizes.read(checkpoint.read_json("params.json")).voices]

    @property
    def can_share_weights(self) -> bool:
        return True

    def demand(self, stage: str) -> Demand:
        if stage == "ar":  # it samples no token, and only its backbone is quantised
            return replace(super().demand(stage), unread=ACOUSTIC_ONLY, vocabulary=0, quantised=r"layers\.")
        codec = self.sizes.codec
        steps = codec.frame_samples // codec.patch
        return Demand(AR_ONLY, token=steps * token_values(codec.stack.width, codec.stack.mlp_width))

    def engine_config(self) -> dict[str, Any]:
        backbone = self.sizes.backbone
        return {
            "model_type": "llama",
            "architectures": ["BatonVoxtral"],
            "num_hidden_layers": backbone.layers,
            "hidden_size": backbone.width,
            "intermediate_size": backbone.mlp_width,
            "num_attention_heads": backbone.heads,
            "num_key_value_heads": backbone.kv_heads,
            "head_dim": backbone.head_size,
            "rms_norm_eps": backbone.eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.sizes.rope_theta},
            "vocab_size": self.sizes.vocabulary,
            "max_position_embeddings": POSITIONS,
            "eos_token_id": STOP_TOKEN,
            "dtype": "bfloat16",
        }

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            defaults={"max_num_seqs": 128},
            required={
                "skip_tokenizer_init": True,
                "generation_config": "vllm",
                "max_logprobs": 1 + self.sizes.codes.acoustic,
                "mm_processor_cache_gb": 0,
                "pipeline_parallel_size": 1,
                "speculative_config": None,
            },
        )

    def plan_speech(self, request: SpeechRequest) -> Utterance:
        cfg_alpha = parse_fields(SpeechFields, request.fields).cfg_alpha
        token = self._tokenizer.get_special_token
        if isinstance(request.voice, str):
            voice = self.voice_items[request.voice]
        elif request.encoded:
            voice = Item.of(CODES, np.array(request.encoded[CODES]), len(request.encoded[CODES]))
        else:
            voice = clip_item(request.voice, self.sizes)
        text = self._tokenizer.encode(request.text, bos=False, eos=False)
        # All frames have one token id, so the prefix cache would take any request's frames for any other's. An item
        # that embeds nothing and is like no other keeps them apart, while all that comes before it is still shared.
        cache_barrier = Item(VOICE, offset=0, length=1, markers=1, digest=uuid.uuid4().hex, data=np.array([0]))
        prompt = (
            Prompt.of_text(token("<s>"), token("[BEGIN_AUDIO]"))
            + Prompt((token("[AUDIO]"),) * voice.length, (voice,), voice.length)
            + Prompt.of_text(token("[NEXT_AUDIO_TEXT]"), *text, token("[REPEAT_AUDIO_TEXT]"))
            + Prompt((token("[BEGIN_AUDIO]"),), (cache_barrier,), 1)
        )
        options = {"cfg_alpha": cfg_alpha}
        return Utterance(prompt, request.max_frames, request.seed, 1 + self.sizes.codes.acoustic, STOP_TOKEN, options)


def voice_file(name: str) -> str:
    """The path of a built-in voice's embeddings within the checkpoint."""
    if not re.fullmatch(r"[\w-]+", name):
        raise StartError(f"params.json lists a voice called {name!r}, which is not a plain name")
    return f"voice_embedding/{name}.pt"
