"""The `diffusion` stage's sections of the configuration, and the memory that follows from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from baton.config import Section
from baton.errors import StartError
from baton.models.family import Family
from baton.stages.kind import StageConfig
from baton.stages.memory import GB, Budget, Memory


class Adapter(Section):
    source: str = Field(min_length=1, description="a file of LoRA, or a folder or hub id that has one")
    weight: float = Field(default=1, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _source_may_stand_alone(cls, written: Any) -> Any:
        return {"source": written} if isinstance(written, str) else written


class DrawingConfig(StageConfig):
    """The keys of any kind of stage that draws."""

    adapters: list[Adapter] = Field(default=[], description="LoRA, merged into the weights as they load")

    def computing_options(self) -> Mapping[str, Any]:
        return {"adapters": self.adapters} if self.adapters else {}

    def obstacle_to_sharing(self) -> str | None:
        return "it has adapters" if self.adapters else None

    def check(self, family: Family, is_used: bool) -> None:
        if self.adapters and not (is_used and family.takes_adapters):
            raise StartError("This model cannot honour the option adapters of the diffusion stage")


class PipelineConfig(DrawingConfig):
    target_load: PositiveInt = 2


class PipelineMemory(Memory):
    cpu_runtime = 2 * GB // 3

    def budget(self) -> Budget:
        """Counts the VAE's peak alone, since it runs after the denoiser, and needs more."""
        return replace(super().budget(), vae=self.value_bytes * self.demand.vae_peak)


class DiffusionConfig(DrawingConfig):
    target_load: PositiveInt = 4
    max_jobs: PositiveInt = Field(default=32, description="images being denoised at once")
    step_tokens: PositiveInt = Field(default=16384, description="tokens in one pass, over all jobs and branches")
    pool_tokens: PositiveInt = Field(default=65536, description="tokens of context that a replica can hold")
    vae_tile: PositiveInt | None = Field(default=None, description="images larger than this square decode in strips")
    forecasting: bool = Field(default=True, description="whether `quality` low and medium may skip passes")
    compile: bool | None = Field(default=None, description="with torch.compile; by default, on a GPU")
    flash_attention: Literal[2, 3] = Field(default=2, description="its version on a GPU; 3 needs an H100 or H200")


class DiffusionMemory(Memory):
    cpu_runtime = 2 * GB // 3

    def budget(self) -> Budget:
        section, demand, size = self.spec.section, self.demand, self.value_bytes
        pool = size * demand.row * section.pool_tokens
        activations = size * demand.token * max(section.step_tokens, demand.least_pass)  # a job is never split
        vae = demand.vae_peak
        if section.vae_tile and section.vae_tile < demand.vae_side:
            vae = max(vae * section.vae_tile**2 // demand.vae_side**2, demand.vae_strips_peak)
        return replace(super().budget(), kv=pool, activations=activations, vae=size * vae)

    def open_limits(self) -> dict[str, tuple[int, int]]:
        section, demand = self.spec.section, self.demand
        limits = {
            "pool_tokens": (section.pool_tokens, demand.least_context),
            "step_tokens": (section.step_tokens, demand.least_pass),
            "vae_tile": (demand.vae_side, demand.vae_side // 2),  # a smaller tile saves nothing more
        }
        return {key: ends for key, ends in limits.items() if key not in section.model_fields_set}

    def ways_to_save(self) -> list[str]:
        return ["a lower pool_tokens"]
