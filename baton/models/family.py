"""What the gateway and the stages need to know about a kind of model. Imports neither torch nor vLLM."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from PIL.Image import Image
from pydantic import BaseModel, Field, ValidationError

from baton.errors import BadRequest
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand, transformer_demand
from baton.models.prompt import Prompt
from baton.models.size import Size, SizeWish
from baton.models.speech import Speaker, SpeechRequest, Utterance
from baton.models.workloads import Workloads
from baton.validation import first_mistake

Part = str | Image
"""One piece of a request's input. Images are upright and RGB."""

PAIR_KEY, IS_GUIDE = "pair", "is_guide"  # in the `extra_args` of a guided generation's two engine requests
ONLY_CACHE = "only_cache"  # in the `extra_args` of an export's engine requests, whose token nobody reads
HIDDEN_STATES = "hidden_states"  # how the names of the cache layers that hold them begin
LARGEST_UNSCALED, SCALED_PIXELS = 1 << 26, 1 << 24  # above a phone's photograph; and the most that a processor keeps

# Dense classes of vLLM's that leave all they load in their tensors. Others keep some elsewhere, or lay it out anew.
SHAREABLE_ARCHITECTURES = {
    *(f"{name}ForCausalLM" for name in ("Gemma2", "Gemma3", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3")),
    *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Idefics3", "MiniCPMV4_6", "Qwen2_5_VL", "Qwen3VL")),
}


@dataclass(frozen=True)
class Turn:
    role: str
    parts: Sequence[Part]


class TemplateOptions(BaseModel, extra="forbid"):
    enable_thinking: bool | None = None


class Reasoning(BaseModel):
    """The ways in which a client asks a model to think, for a family that builds its own prompts."""

    think: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateOptions = Field(default_factory=TemplateOptions)

    @property
    def is_asked(self) -> bool:
        wishes = (self.think, self.chat_template_kwargs.enable_thinking, self.reasoning_effort not in (None, "none"))
        return next(wish for wish in wishes if wish is not None)


@dataclass(frozen=True)
class ChatPlan:
    """A chat whose prompt the family has built."""

    prompt: Prompt
    defaults: Mapping[str, Any]  # for the chat fields that the client left out
    thinks: bool = False  # the answer may open with a thought in <think> tags


@dataclass(frozen=True)
class Generation:
    """Tokens for the `ar` stage to write."""

    prompt: Prompt
    max_tokens: int
    seed: int
    sampling: Mapping[str, Any]  # vLLM's sampling parameters
    is_text: bool = False  # then it is a thought, which the client gets to read
    options: Mapping[str, Any] = field(default_factory=dict)  # reach the model's state as the request's `extra_args`
    guide: Prompt | None = None  # a second sequence that takes the same tokens; the family's classes pair the two

    def salted(self, salt: str) -> "Generation":
        return replace(self, prompt=self.prompt.salted(salt), guide=self.guide.salted(salt) if self.guide else None)


@dataclass(frozen=True)
class DrawRequest:
    turns: Sequence[Turn]
    size: SizeWish
    seeds: Sequence[int]  # one for each image
    fields: Mapping[str, Any]  # all that the client sent, from which the family picks its own
    wants_native_size: bool = False  # a size that is too small for the model is to be scaled down from its own
    mask: Image | None = None  # grey, and white where the picture is to be painted; only if the family `inpaints`
    facts: Any = None  # of the family's `pipeline`, if it has one

    @property
    def text(self) -> str:
        """What the last user message says, for a model that reads no conversation."""
        asked = [turn for turn in self.turns if turn.role == "user"]
        if not asked:
            raise BadRequest(
                "messages: this model draws what the last user message says, and there is none", "messages"
            )
        return "".join(part for part in asked[-1].parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Image]:
        return [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]


@dataclass(frozen=True)
class Drawing:
    """How the images of one request are made: first `generations`, all at once, then denoising against `contexts`."""

    size: Size
    settings: Any  # for the family's painter
    generations: tuple[Generation, ...]
    contexts: Callable[[Sequence[Sequence[int]]], tuple[tuple[Prompt, ...], ...]]  # each image's, from what was written
    longest_context: int  # in tokens, with all that may be written
    inputs: Prompt  # what `usage` counts as input
    tokens_per_image: int
    steps: int  # as the client counts them
    scaled_to: Size | None = None  # what the client gets, if that is not the size that is drawn


@dataclass(frozen=True)
class EngineOptions:
    """vLLM's engine arguments for a family. Users may override `defaults`, but not `required`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Mapping[str, Any] = field(default_factory=dict)
    gpu_defaults: Mapping[str, Any] = field(default_factory=dict)  # further defaults, on a GPU only


class Options(BaseModel, extra="forbid"):
    """What a configuration file may set for a family, under a model's `options`."""


class Family(ABC):
    """One checkpoint of a known kind. Planning keeps no state, may run in any thread, and raises `BadRequest`.

    The model's stages follow from its `engine_tasks`, and from which of `painter`, `pipeline`, `vocoder` and
    `synthesiser` it sets.
    """

    title: ClassVar[str] = "a family from another package"

    options: Options = Options()
    """The family's own settings. These are the defaults, until `open_family` puts the user's in their place."""

    engine_classes: ClassVar[Mapping[str, str]] = {}
    """Classes to register with vLLM: architecture name to "module:class"."""

    engine_tokenizer: ClassVar[str | None] = None
    """A "module:function" from the checkpoint to a tokenizer of transformers, if vLLM cannot load its own."""

    engine_modules: ClassVar[Sequence[str]] = ()
    """Modules that register anything else with vLLM when they are imported."""

    processor_options: ClassVar[type[BaseModel] | None] = None
    """The `mm_processor_kwargs` that any client may send, for a model on vLLM's own class."""

    reads_video_as_shown: ClassVar[bool] = False
    """Whether the engine reads videos through `baton.models.ar.video`, in the place of a reader of vLLM's."""

    media_fitter: ClassVar[str | None] = None
    """A "module:function" that sets a chat's open media options so that they fit, for a model on vLLM's own class.

    It gets vLLM's request and renderer, and the most tokens that one image or video may have.
    """

    painter: ClassVar[str | None] = None
    """The "module:class" of the `Painter` that the diffusion stage runs, if the model draws."""

    exported_layers: ClassVar[str] = ""
    """How the names of the cache layers that the painter gets begin; by default, it gets all."""

    pipeline: ClassVar[str | None] = None
    """The "module:class" of a `Pipeline`, if the model draws without an `ar` stage."""

    inpaints: ClassVar[bool] = False
    """Whether `plan_drawing` reads a request's `mask` and `strength`, which are refused for any other model."""

    takes_adapters: ClassVar[bool] = False
    """Whether the diffusion stage can apply LoRA, which it reads through the checkpoint's pipeline in diffusers."""

    vocoder: ClassVar[str | None] = None
    """The "module:class" of the `Vocoder` that the acoustic stage runs, if the model speaks."""

    synthesiser: ClassVar[str | None] = None
    """The "module:class" of a `Synthesiser`, if the model speaks without an `ar` stage."""

    transcriber: ClassVar[str | None] = None
    """The "module:class" of a `Transcriber` that takes the place of vLLM's own, for a model that transcribes."""

    speaker: Speaker | None = None
    """The voices and the format of the sound, for a model that speaks."""

    picture_turns: int | None = None
    """How many of a chat's newest turns with pictures a drawing can use; by default, all."""

    draw_fields: ClassVar[type[BaseModel] | None] = None
    """The request fields that `plan_drawing` reads, so that the gateway knows which names mean the same."""

    builds_chat_prompts: ClassVar[bool] = False
    """Whether `plan_chat` takes the place of the checkpoint's chat template."""

    workloads: ClassVar[Workloads] = Workloads()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @classmethod
    @cache
    def at(cls, folder: str) -> Self:
        """The family of the checkpoint in a folder, for vLLM's classes, which are given only that.

        It has the default `options`: pass others on in `hf_overrides`.
        """
        return cls(Checkpoint(Path(folder)))

    @classmethod
    @abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool: ...

    @classmethod
    def extra_files(cls, checkpoint: Checkpoint) -> Sequence[str]:
        """What to download beside the configuration, which is there already, and the weights."""
        return ()

    @classmethod
    def repairs(cls, checkpoint: Checkpoint, weight_files: Collection[str]) -> Mapping[str, str | None]:
        """The files that are wrong in one of this family's checkpoints, each with its right text, or None to hide it.

        It is asked about every checkpoint, before `recognises`. The user's own files are never changed.
        """
        return {}

    @cached_property
    def chats(self) -> bool:
        """Whether the model writes text. By default it does, unless it has one of these other ways to answer."""
        return not (self.synthesiser or self.pipeline or self.transcriber)

    @property
    def engine_tasks(self) -> set[str]:
        """Which of "chat", "transcribe" and "embed" its engine is expected to do. Once started, it tells."""
        return {task for task, does in (("chat", self.chats), ("transcribe", self.transcriber)) if does}

    @property
    def edits(self) -> bool:
        """Whether a drawing may have input images."""
        return False

    @property
    def can_share_weights(self) -> bool:
        """Whether replicas on one device can use one copy of the weights.

        Then loading must leave all its results in parameters and persistent buffers, nothing may write to those later,
        and a tensor that two stages hold must have the same form in both.
        """
        return False

    def demand(self, stage: str) -> Demand:
        """What a stage's memory depends on. By default: all the weights, and in `ar` the configured transformer."""
        if stage != "ar":
            return Demand()
        described = self.engine_config() or self.checkpoint.config or self.checkpoint.read_json("params.json")
        pickles = () if self.checkpoint.headers else self.checkpoint.folder.glob("pytorch_model*.bin")
        return replace(transformer_demand(described), other_bytes=sum(file.stat().st_size for file in pickles))

    def engine_config(self) -> dict[str, Any] | None:
        """What vLLM is to read in the place of `config.json`, if it cannot use the checkpoint's own."""
        return None

    def engine_options(self) -> EngineOptions:
        return EngineOptions()

    def check_processor_options(self, options: Mapping[str, Any] | None) -> None:
        try:
            if self.processor_options:
                self.processor_options.model_validate(options or {})
        except ValidationError as error:
            name, reason = first_mistake(error, self.processor_options)
            raise BadRequest(f"mm_processor_kwargs.{name}: {reason}", "mm_processor_kwargs") from None

    def picture_size(self, size: Size) -> Size:
        """The size to which a request's picture may be scaled down, bicubically, as soon as it has been decoded.

        A family that begins with such a resize gives its size, and its results stay the same to the bit.
        """
        if size.height * size.width <= LARGEST_UNSCALED:
            return size
        scale = math.sqrt(SCALED_PIXELS / (size.height * size.width))
        return Size(*(max(1, round(side * scale)) for side in size))

    def plan_chat(self, turns: Sequence[Turn], fields: Mapping[str, Any]) -> ChatPlan:
        """Builds a chat's prompt. Called only if `builds_chat_prompts`."""
        raise NotImplementedError

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        """Says how a request's images are made. Called only if there is a `painter` or a `pipeline`."""
        raise NotImplementedError

    def plan_speech(self, request: SpeechRequest) -> Utterance:
        """Builds the prompt for one piece of speech. Called only if there is a `vocoder`."""
        raise NotImplementedError


class VllmFamily(Family):
    """Any model that vLLM knows, on vLLM's own class and with its own template."""

    title = "a model of vLLM's own"

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.has("config.json") or checkpoint.has("params.json")

    @property
    def engine_tasks(self) -> set[str]:
        return {"embed"} if self.checkpoint.has("modules.json") else {"chat"}  # which sentence-transformers writes

    @property
    def can_share_weights(self) -> bool:
        architectures = self.checkpoint.config.get("architectures") or ()
        return "chat" in self.engine_tasks and bool(SHAREABLE_ARCHITECTURES.intersection(architectures))

    def engine_options(self) -> EngineOptions:
        marks = ("<|im_start|>", "enable_thinking", "</think>")
        thinks_as_qwen = all(mark in self.checkpoint.chat_template for mark in marks)
        return EngineOptions(
            defaults={
                # That cache takes a picture for sent once it is processed, so a refused request would fail the next.
                "mm_processor_cache_gb": 0,
                **({"reasoning_parser": "qwen3"} if thinks_as_qwen else {}),
                **({"max_num_seqs": 128} if self.demand("ar").state else {}),  # each needs its state in the cache
            }
        )
