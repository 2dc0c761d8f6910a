"""A kind of stage from another package, and a family that has it. It beeps once for each word of a text."""

from dataclasses import replace

from pydantic import Field

from baton.models.family import Family
from baton.models.speech import Speaker
from baton.stages.acoustic.client import SynthesiserClient
from baton.stages.kind import Kind, StageConfig
from baton.stages.memory import GB, Memory

RATE, BEEP = 24000, 2400  # samples a second, and in a beep


class OscillatorConfig(StageConfig):
    pitch: int = Field(default=440, gt=0, lt=RATE // 2)


class OscillatorMemory(Memory):
    def budget(self):
        return replace(super().budget(), activations=GB // 4)


OSCILLATOR = Kind(
    attribute="beeps",
    stage="oscillator",
    replica="baton_beeps_stage:OscillatorStage",
    client=SynthesiserClient,  # so the speech pipeline calls it
    queue_unit="speech_characters",
    section=OscillatorConfig,
    memory=OscillatorMemory,
    metrics={"beeps": ("beeps", "Beeps that were made")},
    runs_on_gpu=False,
    dtype="float32",
)


class Beeps(Family):
    title = "Beeps"
    beeps, chats = True, False
    speaker = Speaker(("beep",), aliases={}, sample_rate=RATE, frame_samples=BEEP)

    @classmethod
    def recognises(cls, checkpoint):
        return checkpoint.config.get("model_type") == "beeps"
