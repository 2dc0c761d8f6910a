"""A session's settings, as `session.update` changes them and `response.create` does for one answer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from baton.config import overlay
from baton.errors import BadRequest
from baton.server.media.microphone import PER_MILLISECOND, Detection
from baton.server.routes.items import FunctionTool, Reasoning, ToolChoice
from baton.server.schemas import ListeningBody, SampleRate, VoiceName
from baton.validation import first_mistake

TELEPHONE_RATE = 8000
SILENCE_MS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}  # by the eagerness of `semantic_vad`
MOVED = {  # where the fields of the protocol's beta are now
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "turn_detection": "audio.input.turn_detection",
    "input_audio_format": "audio.input.format",
    "output_audio_format": "audio.output.format",
    "input_audio_transcription": "audio.input.transcription",
}


class Section(BaseModel):
    """A null stands for the default, except that it turns `turn_detection` off."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name == "turn_detection"}


class AudioFormat(Section):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: SampleRate = 24000

    @property
    def name(self) -> str:
        return self.type.removeprefix("audio/")

    @property
    def true_rate(self) -> int:
        return self.rate if self.name == "pcm" else TELEPHONE_RATE


class TurnDetection(Section):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: None = None

    @property
    def detection(self) -> Detection:
        silence = self.silence_duration_ms if self.type == "server_vad" else SILENCE_MS[self.eagerness]
        return Detection(self.threshold, PER_MILLISECOND * self.prefix_padding_ms, PER_MILLISECOND * silence)


class Transcription(Section, ListeningBody):
    stream: bool = Field(default=False, exclude=True)


class Input(Section):
    format: AudioFormat = AudioFormat()
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()


class Output(Section, extra="allow"):
    """Takes the other fields of a request for speech too."""

    format: AudioFormat = AudioFormat()
    voice: VoiceName | None = None
    speed: float | None = Field(default=None, ge=0.25, le=4)


class Audio(Section):
    input: Input = Input()
    output: Output = Output()


def _as_a_word(truncation: Any) -> Any:
    return "auto" if isinstance(truncation, dict) else truncation


class Settings(Section, extra="allow"):
    """Any other field goes to the chat as it is, such as `temperature` or `seed`."""

    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    speech_model: str | None = None
    transcription_model: str | None = None
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    audio: Audio = Audio()
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] = "inf"
    truncation: Annotated[Literal["auto", "disabled"], BeforeValidator(_as_a_word)] = "auto"
    prompt: None = None

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def listener(self) -> str | None:
        return self.audio.input.transcription.model or self.transcription_model

    def changed(self, changes: Mapping[str, Any], param: str) -> "Settings":
        """These settings with some changed. `param` is the field of the client's event that holds the changes."""
        for name in MOVED.keys() & changes.keys():
            raise BadRequest(f"{param}.{name}: that is of the protocol's beta; send {MOVED[name]}", f"{param}.{name}")
        try:
            return Settings.model_validate(overlay(self.model_dump(), changes))
        except ValidationError as error:
            name, reason = first_mistake(error)
            reason = "not supported" if reason == "Input should be None" else reason
            raise BadRequest(f"{param}.{name}: {reason}", f"{param}.{name}") from None
