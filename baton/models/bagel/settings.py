"""What the diffusion stage needs of a request's fields."""

from dataclasses import dataclass

from baton.models.bagel.fields import DrawFields


@dataclass(frozen=True)
class Settings:
    points: int  # of the schedule, one more than its steps
    shift: float
    text_scale: float
    image_scale: float
    interval: tuple[float, float]
    renorm: str
    renorm_min: float

    @classmethod
    def of(cls, fields: DrawFields) -> "Settings":
        return cls(
            points=fields.num_inference_steps,
            shift=fields.timestep_shift,
            text_scale=fields.cfg_text_scale,
            image_scale=fields.cfg_img_scale,
            interval=fields.cfg_interval,
            renorm=fields.cfg_renorm_type,
            renorm_min=fields.cfg_renorm_min,
        )

    @property
    def contexts(self) -> int:
        """How many contexts a guided step needs.

        In order, they are the main one, the one without the instruction, and the one without the images.
        """
        if self.text_scale <= 1:
            return 1
        return 2 if self.image_scale <= 1 else 3
