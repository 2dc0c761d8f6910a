"""The `acoustic` stage's section of the configuration, and the memory that follows from it."""

from dataclasses import replace

from pydantic import Field, PositiveInt

from baton.stages.kind import StageConfig
from baton.stages.memory import Budget, Memory


class AcousticConfig(StageConfig):
    pass_frames: PositiveInt = Field(default=1024, description="frames in one pass, over all utterances")


class VocoderMemory(Memory):
    def budget(self) -> Budget:
        activations = self.value_bytes * self.demand.token * self.spec.section.pass_frames
        return replace(super().budget(), activations=activations)

    def ways_to_save(self) -> list[str]:
        return ["device: cpu for the acoustic stage" if self.spec.device == "cuda" else "a lower pass_frames"]
