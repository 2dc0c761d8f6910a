"""One typed description of a deployment. Flags override the environment, which overrides the file."""

import os
from collections.abc import Callable, Mapping, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from baton.errors import StartError
from baton.validation import first_mistake


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Quantization = Literal["fp8", "int8"]


class StageConfig(Section):
    replicas: PositiveInt = Field(default=1, description="the fewest, if there is a `max_replicas`")
    max_replicas: PositiveInt | None = None
    target_load: PositiveInt = Field(default=32, description="calls for each replica, running or queued")
    grow_seconds: Seconds = Field(default=30, description="that the load must stay above its target")
    shrink_seconds: Seconds = Field(default=600, description="that fewer replicas must have been enough")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="by default, the server's")
    gpus: list[NonNegativeInt] = Field(default=[], description="those it may use, counted among the visible ones")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @model_validator(mode="after")
    def _range_is_ordered(self) -> "StageConfig":
        if self.most_replicas < self.replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, which is less than the {self.replicas} replicas")
        return self


class ChatConfig(Section):
    """The options of `vllm serve` that are not the engine's, under their names there."""

    chat_template: str | None = Field(default=None, description="a file, or the template itself")
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    tool_call_parser: str | None = Field(default=None, description="by default, told from the template")
    enable_prompt_tokens_details: bool = False
    trust_request_chat_template: bool = False
    trust_request_mm_kwargs: bool = False


class ArConfig(StageConfig):
    engine: dict[str, Any] = Field(default={}, description="vLLM's engine arguments")
    chat: ChatConfig = ChatConfig()
    adapters: dict[str, str] = Field(default={}, description="LoRA: a name for clients, to a hub id or a folder")


class DiffusionConfig(StageConfig):
    target_load: PositiveInt = 4
    max_jobs: PositiveInt = Field(default=32, description="images being denoised at once")
    step_tokens: PositiveInt = Field(default=16384, description="tokens in one pass, over all jobs and branches")
    pool_tokens: PositiveInt = Field(default=65536, description="tokens of context that a replica can hold")
    vae_tile: PositiveInt | None = Field(default=None, description="images larger than this square decode in strips")
    forecasting: bool = Field(default=True, description="whether `quality` low and medium may skip passes")
    compile: bool | None = Field(default=None, description="with torch.compile; by default, on a GPU")


class AcousticConfig(StageConfig):
    pass_frames: PositiveInt = Field(default=1024, description="frames in one pass, over all utterances")


class StagesConfig(Section):
    ar: ArConfig = ArConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    acoustic: AcousticConfig = AcousticConfig()

    def of(self, stage: str) -> StageConfig:
        return getattr(self, stage)


class QueueConfig(Section):
    """The work that a gateway takes on for each replica. Chat, drawing and speech are counted apart."""

    requests: PositiveInt = 256
    text_tokens: PositiveInt = Field(default=2_000_000, description="of prompts, and of the answers that they allow")
    image_tokens: PositiveInt = Field(default=10_000_000, description="of each image, times its steps, and of contexts")
    speech_characters: PositiveInt = 500_000


class ModelConfig(Section):
    source: str = Field(min_length=1, description="a hub id or a folder, or a file of weights in one")
    name: str = Field(default="", description="what clients call it; by default, the source")
    revision: str | None = None
    optional: bool = Field(default=False, description="whether the server goes on without it if it cannot start")
    quantization: Quantization | None = Field(default=None, description="of the ar and diffusion stages, as they load")
    share_weights: Literal["auto", True, False] = Field(default="auto", description="among the replicas on a device")
    aliases: dict[str, dict[str, Any] | None] = Field(default={}, description="more names, each with request defaults")
    options: dict[str, Any] = Field(default={}, description="the family's own")
    stages: StagesConfig = StagesConfig()
    queue: QueueConfig = QueueConfig()

    @property
    def served_name(self) -> str:
        return self.name or self.source

    @property
    def names(self) -> tuple[str, ...]:
        return (self.served_name, *self.stages.ar.adapters, *self.aliases)


class MediaConfig(Section):
    allowed_networks: list[IPvAnyNetwork] = Field(default=[], description="private ones that URLs may lead to")
    allowed_folders: list[Path] = Field(default=[], description="where file: URLs may lead")


class LimitsConfig(Section):
    body_bytes: PositiveInt = Field(default=1100 << 20, description="enough for 16 images of 50 MB in base64")
    pending_bytes: PositiveInt = Field(default=4 << 30, description="of the bodies and media of all requests under way")
    json_depth: int = Field(default=64, ge=8, le=190)
    json_values: PositiveInt = 2_000_000
    prompt_characters: PositiveInt = Field(default=4_000_000, description="over all the messages of a chat")
    option_characters: PositiveInt = Field(default=1_000_000, description="of tools, schemas and all other fields")
    message_parts: PositiveInt = Field(default=20_000, description="over all the messages of a chat")
    image_prompt_characters: PositiveInt = 32_000
    speech_characters: PositiveInt = 100_000
    choices: PositiveInt = Field(default=128, description="of text: `n`, times the prompts")
    images: int = Field(default=10, ge=1, le=1000, description="`n`")
    steps: int = Field(default=200, ge=1, le=10_000)
    image_pixels: PositiveInt = 120_000_000
    video_seconds: Seconds = 4 * 3600
    audio_seconds: Seconds = 3600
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
STAGE_NAME = rf"^({GATEWAY}|(.+/)?({'|'.join(StagesConfig.model_fields)}))$"


class GroupConfig(Section):
    """Nodes that are all alike. Those that were started with `baton node --group NAME` belong to it."""

    stages: list[Annotated[str, Field(pattern=STAGE_NAME)]] = Field(description="each STAGE, MODEL/STAGE or gateway")
    gpus: str = Field(default="0", description="of one node, as COUNTxGB or COUNTxCARD")


class ClusterConfig(Section):
    """A server on one machine ignores this."""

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
    level: Literal["error", "warning", "info"] = Field(default="error", description="info has every request")


def _usual_endpoint() -> str | None:
    """One without a scheme is meant for programs that send by gRPC."""
    return given if (given := os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "")).startswith(HTTP) else None


class TracesConfig(Section):
    endpoint: str | None = Field(
        default_factory=_usual_endpoint,
        pattern=f"^({'|'.join(HTTP)})",
        description="of a collector, for OTLP over HTTP",
    )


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
    api_keys: list[Annotated[str, Field(min_length=1)]] = Field(default=[], repr=False, description="more of them")
    no_auth: bool = Field(default=False, description="whether to go without a key even beyond loopback")
    published_at: str | None = Field(default=None, description="HOST:PORT at which a container's port is published")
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
    traces: TracesConfig = Field(default_factory=TracesConfig)

    @property
    def keys(self) -> list[str]:
        return [*filter(None, [self.api_key]), *self.api_keys]

    @model_validator(mode="after")
    def _names_differ(self) -> "Config":
        names = [name for model in self.models for name in model.names]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models are called {name!r}; tell them apart with NAME=MODEL")
        return self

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


def load_config(
    file: Path | Mapping[str, Any] | None,
    models: Sequence[str],
    replicas: Sequence[str],
    flags: Mapping[str, Any],
    defaults: Callable[[Config], list[dict[str, Any]]],
) -> Config:
    """Joins the file or its content, the environment and the command line. A flag that is None was not given."""
    environment = _read_environment()
    values = overlay(_read_file(file) if isinstance(file, Path) else file or {}, environment)
    if isinstance(cluster := environment.get("cluster"), dict) and "groups" in cluster:
        values["cluster"] |= {"groups": cluster["groups"]}  # the file's are those of another cluster
    values |= {name: value for name, value in flags.items() if value is not None}
    if models:
        values["models"] = [_parse_model(model) for model in models]
    counts = dict(map(_parse_replicas, replicas))
    try:
        config = Config(**values)
        values["models"] = config.models or defaults(config)
        config = Config(**values)
    except ValidationError as error:
        name, reason = first_mistake(error, Config)
        raise StartError(f"Invalid configuration: {name}{': ' * bool(name)}{reason}") from None
    overrides_models = bool(flags.get("quantization") or environment.get("quantization"))
    changes: dict[str, Any] = {"models": [_overridden(model, counts, overrides_models) for model in config.models]}
    if config.verbose:
        changes["logs"] = config.logs.model_copy(update={"level": "info"})
    return config.model_copy(update=changes)


def _overridden(model: ModelConfig, replicas: Mapping[str, int], drops_quantization: bool) -> ModelConfig:
    """The model under the flags that apply to every model. It still tells which of its keys the user has set."""
    stages = {}
    for name, count in replicas.items():
        stage = model.stages.of(name)
        most = stage.max_replicas and max(stage.max_replicas, count)
        stages[name] = stage.model_copy(update={"replicas": count, "max_replicas": most})
    quantization = None if drops_quantization else model.quantization
    return model.model_copy(update={"stages": model.stages.model_copy(update=stages), "quantization": quantization})


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is a mapping keeps the keys that the one over it does not mention."""
    both = {key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)}
    return {**under, **over, **{key: overlay(under[key], over[key]) for key in both}}


def _read_environment() -> dict[str, Any]:
    try:
        return EnvSettingsSource(Config)()
    except SettingsError as error:
        raise StartError(f"Invalid environment: {error}") from None


def _read_file(file: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"Cannot read the configuration file {file}: {error}") from None
    if not isinstance(values, dict):
        raise StartError(f"The configuration file {file} must hold keys and values, such as `models:`")
    return {str(key): value for key, value in values.items()}


def _parse_model(argument: str) -> dict[str, str]:
    name, separator, source = argument.partition("=")
    return {"name": name, "source": source} if separator and not Path(argument).is_dir() else {"source": argument}


def _parse_replicas(argument: str) -> tuple[str, int]:
    stage, _, count = argument.partition("=")
    if stage not in StagesConfig.model_fields or not count.isdecimal() or int(count) < 1:
        stages = ", ".join(StagesConfig.model_fields)
        raise StartError(f"--replicas {argument}: expected STAGE=N, with N at least 1 and STAGE one of {stages}")
    return stage, int(count)
