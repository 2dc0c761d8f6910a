"""The part of a family that is the same for all of these models."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand
from baton.models.family import HIDDEN_STATES, Drawing, DrawRequest, EngineOptions, Family
from baton.models.prompt import Prompt
from baton.models.qwen.tokenizer import QwenTokenizer
from baton.models.size import Size, hidden_row_shape

PATCH = 2  # the side of a token, in the VAE's cells
DEFAULT_SIZE, SMALLEST_NATIVE, LONGEST_SIDE = Size(1024, 1024), Size(512, 512), 2048
SCHEDULER = "FlowMatchEulerDiscreteScheduler"
ENCODER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "vocab_size",
)


@dataclass(frozen=True)
class Settings:
    """What the painter needs of a request."""

    steps: int
    scale: float  # of guidance, if there is a second context
    guided_until: float = 1  # the time up to which steps are guided, from 0 for noise to 1
    most_growth: float = 0  # of a velocity's norm through guidance; 0 is no limit
    pictures: Sequence[np.ndarray] = field(default=(), repr=False)  # to edit: 8-bit [height, width, 3]


class FlowFamily(Family):
    """A checkpoint in diffusers' layout. Its text encoder runs in the `ar` stage, and hands over its hidden states."""

    engine_classes: ClassVar[Mapping[str, str]] = {
        "BatonTextEncoder": "baton.models.ar.text_encoder:TextEncoder",
        "BatonPictureEncoder": "baton.models.ar.text_encoder:PictureEncoder",
    }
    exported_layers = HIDDEN_STATES
    takes_adapters = True

    pipelines: ClassVar[Sequence[str]]
    """The names of the classes in diffusers whose checkpoints it serves."""

    skips_last_layer: ClassVar[bool] = False
    """Whether the denoiser reads what the last layer but one gives, and not what the final norm does."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.tokenizer = QwenTokenizer(checkpoint.component("tokenizer"))
        self.denoiser, self.vae = (
            checkpoint.component(part).read_json("config.json") for part in ("transformer", "vae")
        )
        self.scheduler = checkpoint.component("scheduler").read_json("scheduler_config.json")
        self.encoder = checkpoint.component("text_encoder").read_json("config.json")
        self.language = self.encoder | (self.encoder.get("text_config") or {})
        if missing := [key for key in ENCODER_SIZES if key not in self.language]:
            raise StartError(f"{checkpoint.folder / 'text_encoder/config.json'} lacks {missing[0]}")
        self.width = self.language["hidden_size"]
        self.head_size = self.language.get("head_dim") or self.width // self.language["num_attention_heads"]
        self.row_shape = hidden_row_shape(self.width, self.language["num_key_value_heads"], self.head_size)
        self.layers = self.language["num_hidden_layers"] - self.skips_last_layer

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """It leaves a checkpoint with another scheduler to its pipeline, since the painter takes plain Euler steps."""
        if checkpoint.pipeline.get("_class_name") not in cls.pipelines:
            return False
        scheduler = checkpoint.component("scheduler").read_json("scheduler_config.json")
        return SCHEDULER in checkpoint.pipeline["scheduler"] and not scheduler.get("stochastic_sampling")

    @property
    @abstractmethod
    def stride(self) -> int:
        """The side of one token, in pixels."""

    @property
    @abstractmethod
    def longest_context(self) -> int:
        """The most tokens that a prompt can have."""

    @abstractmethod
    def denoiser_demand(self) -> Demand:
        """The `token`, `quantised` and VAE's part of the diffusion stage's demand."""

    @cached_property
    def chats(self) -> bool:
        return False

    @property
    def unread_by_encoder(self) -> str:
        """Matches the names of the tensors that the `ar` stage does not read."""
        unread = ["lm_head", *([] if self.edits else ["visual"])]
        unread += [rf"layers\.{self.layers}", "norm"] if self.skips_last_layer else []
        return rf"(?!text_encoder\.)|text_encoder\.(model\.)?(language_model\.)?({'|'.join(unread)})\."

    @property
    def unread_by_painter(self) -> str:
        return r"text_encoder\." if self.edits else r"text_encoder\.|vae\.(encoder|quant_conv)\."

    def prefix_of(self, tensor: str) -> str:
        """What stands before this name among the text encoder's tensors, which depends on the class that saved them."""
        pattern = re.compile(rf"(text_encoder(\..+)?)\.{re.escape(tensor)}")
        return next((found[1] for name in self.checkpoint.shapes if (found := pattern.fullmatch(name))), "text_encoder")

    def demand(self, stage: str) -> Demand:
        hidden, context = math.prod(self.row_shape), self.longest_context + 1
        if stage == "ar":
            demand = super().demand(stage)
            return replace(demand, unread=self.unread_by_encoder, row=demand.row + hidden, least_context=context)
        image_tokens = math.prod(DEFAULT_SIZE) // self.stride**2 * (2 if self.edits else 1)
        return replace(
            self.denoiser_demand(),
            unread=self.unread_by_painter,
            row=hidden,
            least_context=2 * context,
            least_pass=2 * (image_tokens + 512),
        )

    def engine_config(self) -> dict[str, Any]:
        """The encoder in the words of Qwen3, whose layers are also Qwen2.5's, but for two options."""
        rope = self.language.get("rope_parameters") or self.language.get("rope_scaling") or {}
        sections = {"mrope_section": rope["mrope_section"]} if self.edits else {}  # for text, its axes are equal
        theta = rope.get("rope_theta") or self.language.get("rope_theta", 1e6)
        is_qwen3 = self.encoder.get("model_type") == "qwen3"
        return {
            **{key: self.language[key] for key in ENCODER_SIZES},
            "model_type": "qwen3",
            "architectures": ["BatonPictureEncoder" if self.edits else "BatonTextEncoder"],
            "num_hidden_layers": self.layers,
            "head_dim": self.head_size,
            "attention_bias": not is_qwen3,
            "qk_norm": is_qwen3,
            "rope_parameters": {"rope_type": "default", "rope_theta": theta, **sections},
            "max_position_embeddings": self.longest_context + 1,  # the engine samples a token after any prompt
            "dtype": "bfloat16",
        }

    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            required={
                "skip_tokenizer_init": True,
                "generation_config": "vllm",
                "enforce_eager": True,  # it never decodes, which is what CUDA graphs are for
                "mm_processor_cache_gb": 0,
                "speculative_config": None,
            }
        )

    def drawing(
        self, request: DrawRequest, prompts: Sequence[Prompt], settings: Settings, default_size: Size = DEFAULT_SIZE
    ) -> Drawing:
        """The plan for a request's images, from its prompt and, if it is guided, its negative prompt."""
        smallest = SMALLEST_NATIVE if request.wants_native_size else None
        size, wished = request.size.resolve_natively(default_size, self.stride, LONGEST_SIDE, smallest)
        return Drawing(
            size=size,
            settings=settings,
            generations=(),
            contexts=lambda _: (tuple(prompts),) * len(request.seeds),
            longest_context=max(map(len, prompts)),
            inputs=prompts[0],
            tokens_per_image=math.prod(size) // self.stride**2,
            steps=settings.steps,
            scaled_to=wished if wished != size else None,
        )
