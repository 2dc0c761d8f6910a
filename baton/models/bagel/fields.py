"""BAGEL's request fields, with the defaults of the authors' demo."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from baton.validation import Interval, parse_fields

EDIT_DEFAULTS = {"cfg_img_scale": 2.0, "cfg_interval": (0.0, 1.0), "cfg_renorm_type": "text_channel"}


class DrawFields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    num_inference_steps: int = Field(default=50, ge=2, le=10_000)  # points of the schedule, one more than its steps
    timestep_shift: float = Field(
        default=3.0, ge=0.01, le=100, validation_alias=AliasChoices("timestep_shift", "flow_shift")
    )
    negative_prompt: str = ""
    cfg_text_scale: float = Field(
        default=4.0, ge=0, le=20, validation_alias=AliasChoices("cfg_text_scale", "guidance_scale", "true_cfg_scale")
    )
    cfg_img_scale: float = Field(default=1.5, ge=0, le=20)
    cfg_interval: Interval = (0.4, 1.0)
    cfg_renorm_type: Literal["global", "channel", "text_channel"] = "global"
    cfg_renorm_min: float = Field(default=0.0, ge=0, le=1)
    think: bool = False
    max_think_tokens: int = Field(default=1000, ge=1)
    do_sample: bool = False
    text_temperature: float = Field(default=0.3, ge=0, le=2)

    @classmethod
    def parse(
        cls, fields: Mapping[str, Any], has_images: bool, checkpoint_defaults: Mapping[str, Any] | None = None
    ) -> "DrawFields":
        """Reads a request's fields. Those it leaves out come from `checkpoint_defaults`, then from an edit's.

        A checkpoint has defaults of its own if it was not tuned as the authors' was.
        """
        asked = parse_fields(cls, fields).model_dump(exclude_unset=True)
        edit_defaults = EDIT_DEFAULTS if has_images else {}
        return parse_fields(cls, {**edit_defaults, **(checkpoint_defaults or {}), **asked})
