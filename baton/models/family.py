"""What the gateway and the stages need to know about a kind of model. Imports neither torch nor vLLM."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from PIL.Image import Image

from baton.models.checkpoint import Checkpoint
from baton.models.prompt import Prompt
from baton.models.size import Size, SizeWish
from baton.models.speech import Speaker, SpeechRequest, Utterance

Part = str | Image
"""One piece of a request's input. Images are upright and RGB."""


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
    temperature: float
    seed: int


@dataclass(frozen=True)
class DrawRequest:
    parts: Sequence[Part]
    size: SizeWish
    seed: int
    fields: Mapping[str, Any]  # all that the client sent, from which the family picks its own


@dataclass(frozen=True)
class Drawing:
    """How the images of one request are made: first `thought`, if any, then denoising against `contexts`."""

    size: Size
    settings: Any  # for the family's painter
    thought: Generation | None
    contexts: Callable[[Sequence[int]], tuple[Prompt, ...]]  # from the thought's token ids
    longest_context: int  # in tokens, with the longest thought allowed
    inputs: Prompt  # what `usage` counts as input
    tokens_per_image: int


@dataclass(frozen=True)
class EngineOptions:
    """vLLM's engine arguments for a family. Users may override `defaults`, but not `required`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Mapping[str, Any] = field(default_factory=dict)


class Family(ABC):
    """One checkpoint of a known kind. Planning is pure, may run in any thread, and raises `BadRequest`."""

    engine_classes: ClassVar[Mapping[str, str]] = {}
    """Classes to register with vLLM: architecture name to "module:class"."""

    painter: ClassVar[str | None] = None
    """The "module:class" of the `Painter` that the diffusion stage runs, if the model draws."""

    vocoder: ClassVar[str | None] = None
    """The "module:class" of the `Vocoder` that the acoustic stage runs, if the model speaks."""

    speaker: Speaker | None = None
    """Set with `vocoder`."""

    chats: ClassVar[bool] = True

    builds_chat_prompts: ClassVar[bool] = False
    """Whether `plan_chat` takes the place of the checkpoint's chat template."""

    workloads: ClassVar[Mapping[str, str]] = {}
    """Rows of `baton bench`: a name to a "module:function" from device and dtype to a step and its useful FLOPs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @classmethod
    @abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool: ...

    @classmethod
    def extra_files(cls, checkpoint: Checkpoint) -> Sequence[str]:
        """What to download beside the configuration, which is there already, and the weights."""
        return ()

    @property
    def stages(self) -> tuple[str, ...]:
        return ("ar", *["diffusion"] * bool(self.painter), *["acoustic"] * bool(self.vocoder))

    def engine_config(self) -> dict[str, Any] | None:
        """What vLLM is to read in the place of `config.json`, if it cannot use the checkpoint's own."""
        return None

    def engine_options(self) -> EngineOptions:
        return EngineOptions()

    def plan_chat(self, parts: Sequence[Part], fields: Mapping[str, Any]) -> ChatPlan:
        """Called only if `builds_chat_prompts`."""
        raise NotImplementedError

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        """Called only if there is a `painter`."""
        raise NotImplementedError

    def plan_speech(self, request: SpeechRequest) -> Utterance:
        """Called only if there is a `vocoder`."""
        raise NotImplementedError


class VllmFamily(Family):
    """Any chat model that vLLM knows, on vLLM's own class and with its own template."""

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.has("config.json") or checkpoint.has("params.json")
