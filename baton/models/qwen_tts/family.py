"""How a request to Qwen3-TTS becomes the talker's script."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar, cast

import numpy as np
import pycountry
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from baton.errors import BadRequest
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand
from baton.models.family import EngineOptions, Family
from baton.models.prompt import Prompt
from baton.models.qwen.tokenizer import QwenTokenizer
from baton.models.qwen_tts.script import NONE, ScriptWriter
from baton.models.qwen_tts.sizes import CODEC, CodecSizes, Sizes, Stack, read_config
from baton.models.speech import OPENAI_VOICES, Speaker, SpeechRequest, Utterance
from baton.models.workloads import Workloads
from baton.validation import parse_fields

POSITIONS, CLIP_SECONDS = 8192, (1, 60)
FRAME_TOKEN, STOP_TOKEN = 0, 1  # what the engine is told that it sampled
SCRIPT, SAMPLING, VECTOR, CODES = "script", "sampling", "vector", "codes"  # in `extra_args`, and of an encoded clip
# The model sometimes never ends. Speech takes about 4 frames for a token of text.
LEAST_FRAMES, FRAMES_FOR_A_TOKEN = 100, 12
QUANTISED = r"talker\.model\.layers\."
NOT_DECODING = rf"(?!{CODEC}\.decoder\.)|.*quantizer\.\w+\.input_proj\."
DESIGNED = "default"  # the name of the one voice of a checkpoint that has no speakers
# The speakers that stand for OpenAI's: two men of English, and two women.
STAND_INS = dict.fromkeys(OPENAI_VOICES, "serena") | dict.fromkeys(("coral", "nova", "shimmer"), "vivian")
STAND_INS |= dict.fromkeys(("ash", "ballad", "fable", "verse"), "aiden") | dict.fromkeys(
    ("cedar", "echo", "onyx"), "ryan"
)


class SpeechFields(BaseModel):
    """The defaults hold where `generation_config.json` has none."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    instructions: str = Field(default="", max_length=4096, validation_alias=AliasChoices("instructions", "instruct"))
    ref_text: str = Field(default="", max_length=4096)
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    task_type: str = ""
    repetition_penalty: float = Field(default=1.05, ge=0.1, le=10)
    do_sample: bool = True
    temperature: float = Field(default=0.9, ge=0, le=2)
    top_k: int = Field(default=50, ge=-1, le=1 << 20)
    top_p: float = Field(default=1, gt=0, le=1)
    subtalker_dosample: bool = True
    subtalker_temperature: float = Field(default=0.9, ge=0, le=2)
    subtalker_top_k: int = Field(default=50, ge=-1, le=1 << 20)
    subtalker_top_p: float = Field(default=1, gt=0, le=1)

    @property
    def sampling(self) -> list[float]:
        """The penalty, and then temperature, top-k and top-p for the first code and for the others."""
        first = _rule(self.do_sample, self.temperature, self.top_k, self.top_p)
        others = _rule(self.subtalker_dosample, self.subtalker_temperature, self.subtalker_top_k, self.subtalker_top_p)
        return [self.repetition_penalty, *first, *others]


def _rule(samples: bool, temperature: float, top_k: int, top_p: float) -> tuple[float, float, float]:
    return (temperature, top_k if top_k > 0 else math.inf, top_p) if samples and temperature > 1e-5 else (1, 1, 1)


class QwenTts(Family):
    title = "Qwen3-TTS"
    engine_classes: ClassVar[Mapping[str, str]] = {"BatonQwenTts": "baton.models.qwen_tts.ar.model:QwenTtsTalker"}
    vocoder = "baton.models.qwen_tts.vocoder:QwenTtsVocoder"
    chats = False
    workloads = Workloads(
        widen="baton.models.qwen_tts.workload:widen",
        frames={"qwen-tts-frame": "baton.models.qwen_tts.workload:frame_weights"},
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.sizes, self.codec = read_config(Sizes, checkpoint), read_config(CodecSizes, checkpoint.component(CODEC))
        self.talker, self.clones = self.sizes.talker_config, self.sizes.tts_model_type == "base"
        self._writer = ScriptWriter(self.sizes, QwenTokenizer(checkpoint))
        self._defaults = checkpoint.read_json("generation_config.json")
        voices = {"custom_voice": tuple(self.talker.spk_id), "voice_design": (DESIGNED,), "base": ()}
        own = tuple(voice.lower() for voice in voices[self.sizes.tts_model_type])
        languages = (pycountry.languages.get(name=name) for name in self.talker.codec_language_id)
        self.speaker = Speaker(
            voices=own,
            aliases={alias: voice if voice in own else own[0] for alias, voice in STAND_INS.items() if own},
            sample_rate=self.codec.output_sample_rate,
            frame_samples=self.codec.decoder_config.frame_samples,
            clip_seconds=CLIP_SECONDS if self.clones else None,
            any_voice_speaks=tuple(language.alpha_3 for language in languages if language),
            encodes_clips_first=True,
            reads=("task_type", "ref_text") if self.clones else ("task_type",),
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "qwen3_tts"

    @property
    def unread_by_talker(self) -> str:
        return rf"{CODEC}\.decoder\." if self.clones else rf"{CODEC}\.|speaker_encoder\."

    def demand(self, stage: str) -> Demand:
        if stage == "ar":  # it samples no token of vLLM's
            return replace(super().demand(stage), unread=self.unread_by_talker, vocabulary=0, quantised=QUANTISED)
        decoder = self.codec.decoder_config  # whose last level is the largest, with about four tensors at a time
        return Demand(
            NOT_DECODING, token=4 * decoder.frame_samples * decoder.decoder_dim >> len(decoder.upsample_rates)
        )

    def engine_config(self) -> dict[str, Any]:
        """The talker in the words of Qwen3. Its rope has three axes, but they are always equal."""
        return {
            **self.talker.model_dump(include=Stack.model_fields.keys() - {"rope_theta"}),
            "model_type": "qwen3",
            "architectures": ["BatonQwenTts"],
            "rope_parameters": {"rope_type": "default", "rope_theta": self.talker.rope_theta},
            "vocab_size": self.talker.vocab_size,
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
                "max_logprobs": self.talker.num_code_groups,
                # The engine's tokens only stand in for a script's rows, which the model embeds itself.
                "enable_prompt_embeds": True,
                "enable_prefix_caching": False,
                "pipeline_parallel_size": 1,
                "speculative_config": None,
            },
        )

    def plan_speech(self, request: SpeechRequest) -> Utterance:
        given = {name: value for name, value in request.fields.items() if value is not None}
        fields, clip = parse_fields(SpeechFields, self._defaults | given), request.encoded or {}
        if fields.task_type and fields.task_type.lower() != self.sizes.tts_model_type.replace("_", ""):
            raise BadRequest(f"task_type: this checkpoint is of the type {self.sizes.tts_model_type}", "task_type")
        voice = request.voice if isinstance(request.voice, str) else ""
        speakers = {name.lower(): speaker for name, speaker in self.talker.spk_id.items()}
        takes_instructions = not self.clones and self.sizes.tts_model_size != "0b6"
        script = self._writer.head(
            fields.instructions if takes_instructions else "",
            self._language(request.language, voice),
            NONE if clip else speakers.get(voice),
        )
        words, example = self._writer.words(request.text), []
        most_frames = min(request.max_frames, LEAST_FRAMES + FRAMES_FOR_A_TOKEN * len(words))
        if clip and fields.ref_text and not fields.x_vector_only_mode:
            words, example = [*self._writer.words(fields.ref_text), *words], cast(list[list[int]], clip[CODES])
        is_whole = not self.clones if fields.non_streaming_mode is None else fields.non_streaming_mode
        self._writer.finish(script, words, example, is_whole)
        return Utterance(
            prompt=Prompt.of_text(*[FRAME_TOKEN] * len(script.rows)),
            max_frames=request.max_frames if "max_new_tokens" in given else most_frames,
            seed=request.seed,
            frame_codes=self.talker.num_code_groups,
            stop_token=STOP_TOKEN,
            options={SCRIPT: asdict(script), SAMPLING: fields.sampling, VECTOR: clip.get(VECTOR)},
            lead_in=np.array(example, np.int32) if example else None,
        )

    def _language(self, asked: str | None, voice: str) -> int | None:
        """The code for a language. A voice with a dialect speaks it, unless a language other than Chinese is asked."""
        dialect = self.talker.spk_is_dialect.get(voice)
        name = dialect if dialect and asked in (None, "Chinese") else asked
        return self.talker.codec_language_id.get(str(name).lower())
