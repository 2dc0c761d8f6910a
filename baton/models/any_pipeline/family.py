"""How a request becomes the arguments of a pipeline of diffusers'."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image, Resampling
from pydantic import BaseModel, ConfigDict, Field

from baton.errors import BadRequest
from baton.models.checkpoint import Checkpoint
from baton.models.demand import Demand
from baton.models.family import Drawing, DrawRequest, Family
from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.validation import parse_fields

DRAW, EDIT, INPAINT = "draw from a prompt alone", "edit a picture", "paint within a mask"
DENOISERS = ("transformer", "unet")  # the names that a pipeline has for one
QUANTISED = r"(transformer|unet)\..*(blocks|layers)\.\d+\.(?!.*time_emb)"
LONGEST_SIDE, TOKEN_SIDE = 2048, 16  # work is counted as if a token had that many pixels a side
USUAL_STEPS, USUAL_SIDE = 50, 1024  # for a pipeline that does not say


@dataclass(frozen=True)
class Facts:
    size: Size  # by default
    stride: int  # of which its sides are multiples
    tasks: Mapping[str, Mapping[str, float | None]]  # each one's arguments, with those defaults that are numbers


@dataclass(frozen=True)
class Settings:
    task: str
    arguments: Mapping[str, Any]


class DrawFields(BaseModel):
    """What is left out keeps the pipeline's default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_inference_steps: int | None = Field(default=None, ge=1, le=10_000)
    guidance_scale: float | None = Field(default=None, ge=0, le=100)
    true_cfg_scale: float | None = Field(default=None, ge=0, le=100)
    negative_prompt: str | None = None
    strength: float | None = Field(default=None, gt=0, le=1)


class AnyPipeline(Family):
    title = "a pipeline of diffusers' own"
    pipeline = "baton.models.any_pipeline.pipeline:DiffusersPipeline"
    draw_fields = DrawFields
    picture_turns = 1
    takes_adapters = True
    inpaints = True

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.pipeline)

    @property
    def edits(self) -> bool:
        """Nearly all can. Planning refuses an edit for one that cannot."""
        return True

    def demand(self, stage: str) -> Demand:
        vae = self.checkpoint.components["vae"].config if "vae" in self.checkpoint.components else {}
        widths = vae.get("block_out_channels") or vae.get("decoder_block_out_channels") or [vae.get("base_dim", 128)]
        return Demand(quantised=QUANTISED, vae_peak=5 * USUAL_SIDE**2 * max(widths[:2]))

    def plan_drawing(self, request: DrawRequest) -> Drawing:
        facts: Facts = request.facts
        task = _task(request)
        if task not in facts.tasks:
            raise BadRequest(f"This model cannot {task}", {DRAW: "model", EDIT: "image", INPAINT: "mask"}[task])
        known, given = facts.tasks[task], parse_fields(DrawFields, request.fields).model_dump(exclude_none=True)
        if unknown := [name for name, value in given.items() if name not in known and value != ""]:
            raise BadRequest(f"{unknown[0]}: this model's pipeline does not take it to {task}", unknown[0])
        default = facts.size if task == DRAW else _within(request.pictures[0], facts.size)
        smallest = facts.size if request.wants_native_size else None
        size, wished = request.size.resolve_natively(default, facts.stride, LONGEST_SIDE, smallest)
        arguments = {**given, "prompt": request.text, "height": size.height, "width": size.width}
        if task != DRAW:
            # With a strength, the picture is the canvas. Without, the pipeline looks at it, at a size of its choice.
            is_canvas = "strength" in known or "height" not in known
            arguments["image"] = _resized(request.pictures[0], size) if is_canvas else request.pictures[0]
        if request.mask:
            arguments["mask_image"] = _resized(request.mask, size)
        return Drawing(
            size=size,
            settings=Settings(task, {name: value for name, value in arguments.items() if name in known}),
            generations=(),
            contexts=lambda _: ((),) * len(request.seeds),
            longest_context=0,
            inputs=Prompt(),
            tokens_per_image=max(1, math.prod(size) // TOKEN_SIDE**2),
            steps=_steps({**known, **given}),
            scaled_to=wished,  # also for a pipeline that keeps to sizes of its own
        )


def _task(request: DrawRequest) -> str:
    if len(request.pictures) > 1:
        raise BadRequest(f"image: this model takes one at a time, and there are {len(request.pictures)}", "image")
    if not request.mask:
        return EDIT if request.pictures else DRAW
    if not request.pictures:
        raise BadRequest("mask: there is no picture to paint in", "mask")
    mask, [picture] = request.mask, request.pictures
    if not math.isclose(mask.width / mask.height, picture.width / picture.height, rel_tol=0.02):
        raise BadRequest(f"mask: it is {mask.width}x{mask.height}, which is not the shape of the picture", "mask")
    return INPAINT


def _steps(arguments: Mapping[str, Any]) -> int:
    steps, strength = int(arguments.get("num_inference_steps") or USUAL_STEPS), arguments.get("strength") or 1
    if steps * strength < 1:
        raise BadRequest(f"strength: at {strength}, not one of {steps} steps would be taken", "strength")
    return steps


def _within(picture: Image, largest: Size) -> Size:
    """A picture's size, scaled down to the area of `largest` if it has more."""
    scale = min(1, math.sqrt(math.prod(largest) / math.prod(picture.size)))
    return Size(max(1, round(picture.height * scale)), max(1, round(picture.width * scale)))


def _resized(picture: Image, size: Size) -> Image:
    return picture.resize((size.width, size.height), Resampling.LANCZOS)
