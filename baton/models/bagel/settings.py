"""What the diffusion stage needs of a request's fields."""

from dataclasses import dataclass

from baton.models.bagel.fields import DrawFields


@dataclass(frozen=True)
class Settings:
    points: int
    shift: float
    text_scale: float
    image_scale: float
    interval: tuple[float, float]
    renorm: str
    renorm_min: float

    @classmethod
    def of(cls, fields: DrawFields) -> "Settings":
        return cls(
            fields.num_inference_steps,
            fields.timestep_shift,
            fields.cfg_text_scale,
            fields.cfg_img_scale,
            fields.cfg_interval,
            fields.cfg_renorm_type,
            fields.cfg_renorm_min,
        )

    @property
    def contexts(self) -> int:
        """How many a guided step needs, of: the main one, that without the instruction, that without the images."""
        return 1 if self.text_scale <= 1 else 2 if self.image_scale <= 1 else 3
