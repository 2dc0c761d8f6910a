"""MammothModa2's request fields, and what the diffusion stage needs of them."""

import math
from dataclasses import dataclass

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from baton.models.size import Size
from baton.validation import Interval

GRID_CELLS = 1024  # the authors write 32 x 32 both for 512 and for 1024 pixels
CELL_PIXELS = 16
# The authors' default, which the model is used with.
NEGATIVE_PROMPT = (
    "deformed, blurry, over saturation, bad anatomy, disfigured, poorly drawn face, mutation, mutated, extra_limb, "
    "ugly, poorly drawn hands, fused fingers, messy drawing, broken legs censor, censored, censor_bar "
    "Create an image from the instruction."
)


class DrawFields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_inference_steps: int = Field(default=50, ge=1, le=10_000)
    text_guidance_scale: float = Field(
        default=9.0,
        ge=0,
        le=20,
        validation_alias=AliasChoices("text_guidance_scale", "guidance_scale", "true_cfg_scale"),
    )
    negative_prompt: str = NEGATIVE_PROMPT
    cfg_range: Interval = (0.0, 1.0)
    ar_cfg_scale: float = Field(default=6.0, ge=0, le=20)
    ar_height: int | None = Field(default=None, ge=1, le=128)
    ar_width: int | None = Field(default=None, ge=1, le=128)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_k: int = Field(default=2048, ge=-1, lt=2**31)
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.1, le=10)

    def grid(self, size: Size) -> Size:
        """The grid to write for an image, unless the request sets its sides.

        It has a cell for each square of 16 pixels; for a large image, about 1,024 cells in the image's shape.
        """
        cell = max(CELL_PIXELS, math.sqrt(size.height * size.width / GRID_CELLS))
        rows, columns = (max(1, round(side / cell)) for side in size)
        return Size(self.ar_height or rows, self.ar_width or columns)

    @property
    def guided_steps(self) -> tuple[bool, ...]:
        """Whether each step is guided.

        `cfg_range` is over the share of the steps that are done, not over time, and includes both ends.
        """
        low, high = self.cfg_range
        steps = self.num_inference_steps
        return tuple(self.text_guidance_scale > 1 and low <= step / steps <= high for step in range(steps))


@dataclass(frozen=True)
class Settings:
    """What the painter needs of a request."""

    scale: float
    guided: tuple[bool, ...]  # for each step
    text_rows: tuple[int, ...]  # the main context's rows that the DiT reads as they are
    image_rows: tuple[int, ...]  # those that it reads through the Q-Former
