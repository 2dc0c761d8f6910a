"""The keys of the configuration. Each kind of stage defines and checks its own section of a model's `stages`."""

from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, NonNegativeInt, PositiveInt, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Quantization = Literal["fp8", "int8"]
Dialect = Literal["openai", "vllm-omni"]


class QueueConfig(Section):
    """The work that a gateway takes on for each replica. Each kind of work is counted apart."""

    requests: PositiveInt = 256
    text_tokens: PositiveInt = Field(default=2_000_000, description="of prompts, and of the answers that they allow")
    image_tokens: PositiveInt = Field(default=10_000_000, description="of each image, times its steps, and of contexts")
    speech_characters: PositiveInt = 500_000
    recording_seconds: PositiveInt = 100_000


class VoiceConfig(Section):
    clip: Path = Field(description="a file of sound")
    text: str = Field(default="", description="what is said in it, for a model that takes `ref_text`")

    @model_validator(mode="before")
    @classmethod
    def _clip_may_stand_alone(cls, written: Any) -> Any:
        return {"clip": written} if isinstance(written, str) else written


class ModelConfig(Section):
    source: str = Field(min_length=1, description="a hub id or a folder, or a file of weights in one")
    name: str = Field(default="", description="what clients call it; by default, the source")
    revision: str | None = None
    optional: bool = Field(default=False, description="whether the server goes on without it if it cannot start")
    quantization: Quantization | None = Field(default=None, description="of the stages that can take it")
    share_weights: Literal["auto", True, False] = Field(default="auto", description="among the replicas on a device")
    dialect: Dialect = Field(default="openai", description="whose defaults and shapes of answer its requests get")
    aliases: dict[str, dict[str, Any] | None] = Field(default={}, description="more names, each with request defaults")
    voices: dict[str, VoiceConfig] = Field(default={}, description="more of them, by name, for a model that clones")
    options: dict[str, Any] = Field(default={}, description="the family's own")
    stages: dict[str, dict[str, Any]] = Field(default={}, description="a section for each stage, as it was written")
    queue: QueueConfig = QueueConfig()

    @property
    def served_name(self) -> str:
        return self.name or self.source


class MediaConfig(Section):
    allowed_networks: list[IPvAnyNetwork] = Field(default=[], description="private ones that URLs may lead to")
    allowed_folders: list[Path] = Field(default=[], description="where file: URLs may lead")


class LimitsConfig(Section):
    body_bytes: PositiveInt = Field(default=1100 << 20, description="enough for 16 images of 50 MB in base64")
    pending_bytes: PositiveInt = Field(default=4 << 30, description="of the bodies and media of all requests under way")
    text_bytes: PositiveInt = Field(default=64 << 20, description="of a JSON body, without its media")
    json_depth: int = Field(default=64, ge=8, le=190)
    json_values: PositiveInt = 2_000_000
    prompt_characters: PositiveInt = Field(default=4_000_000, description="over all the messages of a chat")
    option_characters: PositiveInt = Field(default=1_000_000, description="of tools, schemas and all other fields")
    message_parts: PositiveInt = Field(default=20_000, description="over all the messages of a chat")
    image_prompt_characters: PositiveInt = 32_000
    transcription_prompt_characters: PositiveInt = 32_000
    speech_characters: PositiveInt = 100_000
    choices: PositiveInt = Field(default=128, description="of text: `n`, times the prompts")
    images: int = Field(default=10, ge=1, le=1000, description="`n`")
    steps: int = Field(default=200, ge=1, le=10_000)
    image_pixels: PositiveInt = 120_000_000
    video_seconds: Seconds = 4 * 3600
    audio_seconds: Seconds = 3600
    recording_seconds: Seconds = Field(default=4 * 3600, description="of one to transcribe")
    recording_bytes: PositiveInt = Field(default=1 << 30, description="enough for an hour and a half from a CD")
    embedding_inputs: PositiveInt = 2048
    link_bytes: PositiveInt = Field(default=2 << 30, description="of the images that a gateway keeps behind links")
    media_items: PositiveInt = Field(default=16, description="images, videos and clips in one request")
    media_bytes: PositiveInt = Field(default=50 << 20, description="of one image or clip")
    request_pixels: PositiveInt = Field(default=400_000_000, description="over all the images of one request")
    video_bytes: PositiveInt = 256 << 20
    redirects: int = Field(default=5, ge=0)
    fetch_seconds: Seconds = Field(default=30, description="for one URL, all told")
    silence_seconds: Seconds = Field(default=600, description="the longest that a request may not advance")
    retries: NonNegativeInt = Field(default=2, description="of a request whose replica dies")


GATEWAY = "gateway"
HTTP = ("http://", "https://")
GROUP_NAME = r"^[a-z]([a-z0-9-]*[a-z0-9])?$"


class GroupConfig(Section):
    """Nodes that are all alike. Those that were started with `baton node --group NAME` belong to it."""

    stages: list[str] = Field(description="each STAGE, MODEL/STAGE or gateway")
    gpus: str = Field(default="0", description="of one node, as COUNTxGB or COUNTxCARD")


class ClusterConfig(Section):
    """How the server spreads over a cluster's nodes. A server on one machine ignores this."""

    gateways: PositiveInt = Field(default=1, description="of the Serve application; `baton serve` is always one")
    groups: dict[Annotated[str, Field(pattern=GROUP_NAME)], GroupConfig] = {}

    def group_of(self, *names: str) -> str | None:
        """The group that has the first of these among its stages."""
        return next((key for name in names for key, group in self.groups.items() if name in group.stages), None)

    @model_validator(mode="after")
    def _stages_have_one_group(self) -> "ClusterConfig":
        for key, group in self.groups.items():
            for stage in group.stages:
                if (first := self.group_of(stage)) != key:
                    raise ValueError(f"{stage} is in both {first} and {key}, and can have only one group")
        return self


class LogsConfig(Section):
    format: Literal["text", "json"] = "text"
    level: Literal["error", "warning", "info"] = Field(default="warning", description="info has every request")


class TracesConfig(Section):
    """Where spans go. What is not set here is read from OpenTelemetry's own variables."""

    endpoint: str | None = Field(default=None, pattern=f"^({'|'.join(HTTP)})", description="of a collector")
    protocol: Literal["grpc", "http/protobuf"] | None = Field(default=None, description="by default, by the port")


class KeyConfig(Section):
    """An API key and what its client may use. A plain string stands for a key with the defaults."""

    key: str = Field(min_length=1, repr=False)
    name: str = Field(default="", pattern=r"^[\w.@-]{0,64}$", description="in metrics and logs; by default, key-N")
    weight: float = Field(default=1, ge=0.001, le=1000, description="its share of a busy server, against others'")
    requests_per_minute: PositiveInt | None = None
    concurrent_requests: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_plain(cls, given: Any) -> Any:
        return {"key": given} if isinstance(given, str | int | float) else given


class Config(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATON_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    models: list[ModelConfig] = []
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    quantization: Quantization | None = Field(default=None, description="for every model that can take it")
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    api_keys: list[KeyConfig] = Field(default=[], repr=False, description="more of them")
    no_auth: bool = Field(default=False, description="whether to go without a key even beyond loopback")
    published_at: str | None = Field(default=None, description="HOST:PORT at which a container's port is published")
    public_url: str | None = Field(default=None, pattern="^https?://", description="with which links to images begin")
    allowed_hosts: list[str] = Field(default=[], description="more names under which a server without a key answers")
    cors_origins: list[str] = []
    drain_seconds: float = Field(default=120, ge=0, allow_inf_nan=False, description="for requests, after SIGTERM")
    address: str | None = None
    verbose: bool = False
    check: bool = True
    media: MediaConfig = MediaConfig()
    limits: LimitsConfig = LimitsConfig()
    cluster: ClusterConfig = ClusterConfig()
    logs: LogsConfig = LogsConfig()
    traces: TracesConfig = TracesConfig()

    @property
    def keys(self) -> list[str]:
        return [one.key for one in self.named_keys]

    @property
    def named_keys(self) -> list[KeyConfig]:
        """All the keys. One without a name is called after its place among them."""
        keys = [KeyConfig(key=self.api_key), *self.api_keys] if self.api_key else self.api_keys
        return [one.model_copy(update={"name": one.name or f"key-{place}"}) for place, one in enumerate(keys, 1)]

    @model_validator(mode="after")
    def _groups_name_models(self) -> "Config":
        known = {"", *(model.served_name for model in self.models)}
        for key, group in self.cluster.groups.items():
            for name in (stage.rpartition("/")[0] for stage in group.stages):
                if self.models and name not in known:
                    raise ValueError(f"the group {key} has a stage of {name!r}, and no model is called that")
        return self


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two trees of settings. Where both have a value that is not a mapping, that of `over` wins."""
    both = {key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)}
    return {**under, **over, **{key: overlay(under[key], over[key]) for key in both}}
