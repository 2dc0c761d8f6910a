"""The request fields that do not depend on the model. Unknown ones are ignored, or left to the family or vLLM."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from baton.models.size import SizeWish

Fields = Mapping[str, object]
"""All that a client sent in a request's body, without its nulls."""

WHOLE = TypeAdapter(int)
Side = Annotated[int, Field(ge=1, lt=100_000)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
ImageFormat = Annotated[
    Literal["png", "jpeg", "webp"], BeforeValidator(lambda name: str(name).lower().replace("jpg", "jpeg"))
]
SampleRate = Annotated[
    Literal[8000, 12000, 16000, 22050, 24000, 32000, 44100, 48000],
    BeforeValidator(lambda rate: WHOLE.validate_python(rate)),
]
VoiceName = Annotated[str, BeforeValidator(lambda voice: voice.get("id") if isinstance(voice, dict) else voice)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="By default, the first model that can do the job.")
    stream: bool = False


class AspectRatio(BaseModel):
    aspect_ratio: str | None = Field(default=None, pattern=r"^[1-9][0-9]{0,3}:[1-9][0-9]{0,3}$")


class DrawBody(Body):
    """What every way of asking for an image has in common."""

    n: int = Field(default=1, ge=1, validation_alias=AliasChoices("n", "num_outputs_per_prompt"))
    seed: Seed | None = Field(default=None, description="Image i uses seed + i.")
    size: str = Field(default="auto", description="`auto` or `WIDTHxHEIGHT`; the nearest drawable size is used.")
    width: Side | None = None
    height: Side | None = None
    image_config: AspectRatio = AspectRatio()
    output_format: ImageFormat = "png"
    output_compression: int = Field(default=100, ge=0, le=100, description="The quality of jpeg and webp.")
    quality: str = Field(default="auto", description="`low` and `medium` are quicker drafts; all else is exact.")
    background: Literal["auto", "opaque"] = "auto"

    @field_validator("size")
    @classmethod
    def _is_size(cls, size: str) -> str:
        if not re.fullmatch(r"auto|[1-9][0-9]{0,4}x[1-9][0-9]{0,4}", size := size.strip().lower()):
            raise ValueError('expected "auto" or "WIDTHxHEIGHT", such as "1024x768"')
        return size

    @property
    def wish(self) -> SizeWish:
        width, height = (None, None) if self.size == "auto" else map(int, self.size.split("x"))
        across, _, down = (self.image_config.aspect_ratio or "").partition(":")
        return SizeWish(self.width or width, self.height or height, int(across) / int(down) if down else None)


class GenerationBody(DrawBody):
    prompt: str = Field(min_length=1)
    response_format: Literal["b64_json", "url", "file"] = Field(
        default="b64_json", description="`file` is the image alone."
    )
    partial_images: int = Field(default=0, ge=0, le=3, description="Previews to stream before the image.")
    extra_params: dict[str, Any] = Field(default={}, description="The model's own fields; also read at the top level.")


def _unwrap_url(value: Any) -> Any:
    """A picture's bytes or address. Clients send that bare, as {"url": ...}, as {"image_url": ...}, or nested."""
    while isinstance(value, dict) and ("url" in value or "image_url" in value):
        value = value.get("url", value.get("image_url"))
    if not isinstance(value, str | bytes):
        raise ValueError("expected an uploaded file or a URL")
    return value


Source = Annotated[Any, BeforeValidator(_unwrap_url)]


class MaskFields(BaseModel):
    mask: Source = Field(default=None, validation_alias=AliasChoices("mask", "mask_image"))


class EditBody(GenerationBody):
    images: list[Source] = Field(
        min_length=1,
        description='In JSON, `[{"image_url": "data:..."}]`. In a form, files called `image` or `image[]`.',
    )

    @model_validator(mode="before")
    @classmethod
    def _image_is_images(cls, fields: Any) -> Any:
        names = [name for name in ("image", "images", "url") if fields.get(name)]
        if len(names) > 1:
            raise ValueError(
                f"{' and '.join(names[:2])} are both given, in no known order; send all pictures in one of them"
            )
        given = fields[names[0]] if names else []
        return fields | {"images": given if isinstance(given, list) or names == ["images"] else [given]}


class ContentPart(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_a_type(cls, part: Any) -> Any:
        """Gives a type to a bare string, and to a part whose one key says what it is, as vLLM does."""
        if isinstance(part, dict) and "type" not in part and len(keys := part.keys() - {"uuid"}) == 1:
            return part | {"type": keys.pop()}
        return {"type": "text", "text": part} if isinstance(part, str) else part


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    images: list[Source] | None = Field(default=None, description="The pictures of an earlier answer.")
    tool_calls: list[dict[str, Any]] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextBody(Body):
    """The fields of a chat or a completion that the gateway reads. vLLM reads the others."""

    n: int = Field(default=1, ge=1)
    max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    cache_salt: str | None = Field(default=None, min_length=1, description="Keeps caches apart, within one key.")
    lora: None = Field(default=None, description="Not supported: an adapter is asked for by its name, as `model`.")

    @field_validator("lora", mode="before")
    @classmethod
    def _is_not_given(cls, lora: Any) -> None:
        if lora:
            raise ValueError("not supported; ask for an adapter by its name, as the model")

    def for_engine(self, fields: Fields, model: str, salt: str) -> dict[str, object]:
        """The fields as vLLM is to get them, with a `cache_salt` that holds for one API key alone."""
        kept = {name: value for name, value in fields.items() if self.stream or name != "stream_options"}
        if kept.get("top_p") == 0:  # which vLLM refuses
            kept |= {"top_p": 1, "top_k": 1}
        if salt:
            kept["cache_salt"] = hashlib.sha256(f"{salt}{self.cache_salt or ''}".encode()).hexdigest()
        return kept | {"model": model, "stream": self.stream}


class CompletionBody(TextBody):
    prompt: str | list[Any] | None = Field(default=None, description="A text or token ids, or a list of either.")

    @property
    def prompts(self) -> list[str | list[int]]:
        return _each_prompt(self.prompt)


class ChatAudio(BaseModel, extra="allow"):
    """How a chat's answer is to sound. It takes the other fields of a request for speech too."""

    voice: VoiceName | None = None
    format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm16"] | None = Field(
        default=None, description="By default `wav`, and in a stream `pcm16`."
    )


class ChatBody(TextBody):
    messages: list[Message] = Field(min_length=1)
    modalities: list[Literal["text", "image", "audio"]] = Field(
        default=["text"], description="With `image`, the model draws. With `audio`, its answer is spoken."
    )
    audio: ChatAudio = ChatAudio()
    speech_model: str | None = Field(default=None, description="Speaks the answer; by default, the first that can.")
    transcription_model: str | None = Field(default=None, description="Hears for a model that cannot; likewise.")
    max_tokens: int | None = Field(
        default=None, ge=1, lt=2**31, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = True


class VoiceBody(Body):
    """Who speaks, and how."""

    voice: VoiceName | None = Field(default=None, validation_alias=AliasChoices("voice", "speaker"))
    ref_audio: str | None = Field(default=None, description="The URL of a clip whose voice is to be cloned.")
    language: str | None = Field(default=None, description="A name or a code, which must be the voice's own.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    speed: float = Field(default=1, ge=0.25, le=4)
    sample_rate: SampleRate = 24000
    seed: Seed | None = Field(default=None, description="Piece i of a long text uses seed + i.")
    max_new_tokens: int | None = Field(default=None, ge=1, le=4096, description="The most frames, over all pieces.")


class SpeechBody(VoiceBody):
    input: str

    @field_validator("input")
    @classmethod
    def _is_not_blank(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("there is nothing to say")
        return text


class ListeningBody(Body):
    """What every way of asking for a transcript has in common."""

    language: str | None = Field(default=None, description="A code or a name. By default, the model finds out.")
    languages: list[str] = Field(default=[], description="If there is just one, it is the `language`.")
    prompt: str = Field(default="", description="Text that came before, whose words and style the model follows.")
    keywords: list[str] = Field(default=[], description="Words to expect. They are added to the prompt.")
    temperature: float = Field(default=0, ge=0, le=2)
    seed: Seed | None = None

    @property
    def asked_language(self) -> str | None:
        return self.language or (self.languages[0] if len(self.languages) == 1 else None)

    @property
    def hint(self) -> str:
        return f"{self.prompt} {', '.join(self.keywords)}".strip()


class TranscriptionBody(ListeningBody):
    file: Source = Field(
        description="In a form, the recording. In JSON, its URL.", json_schema_extra={"format": "binary"}
    )
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = []


class EmbeddingBody(Body):
    """The fields of a request for embeddings that the gateway reads. vLLM reads the others."""

    input: str | list[Any] | None = Field(default=None, description="A text or token ids, or a list of either.")
    messages: list[Message] | None = Field(default=None, min_length=1, description="In the place of `input`.")
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def inputs(self) -> list[str | list[int]]:
        return _each_prompt(self.input)


class TokenizeBody(Body):
    prompt: str | None = None
    messages: list[Message] | None = Field(default=None, min_length=1, description="In the place of `prompt`.")


class DetokenizeBody(Body):
    tokens: list[Any]


def _each_prompt(given: str | list[Any] | None) -> list[str | list[int]]:
    """Each text or list of token ids. vLLM words the error for anything else."""
    if not isinstance(given, list):
        return [] if given is None else [given]
    return [one for one in given if isinstance(one, str | list)] or [given]


def pick_seeds(asked: int | None, count: int) -> tuple[int, ...]:
    """Consecutive seeds, within vLLM's signed 64 bits. A random one is small enough for any client's numbers."""
    first = secrets.randbits(31) if asked is None else asked
    return tuple((first + index + 2**63) % 2**64 - 2**63 for index in range(count))


def documented(schema: type[BaseModel], *content_types: str) -> dict[str, Any]:
    """The OpenAPI description of a body that a route reads by itself."""
    described = schema.model_json_schema()
    definitions = described.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inline(value) for key, value in node.items()}
        return [inline(value) for value in node] if isinstance(node, list) else node

    content = {kind: {"schema": inline(described)} for kind in ("application/json", *content_types)}
    return {"requestBody": {"required": True, "content": content}}
