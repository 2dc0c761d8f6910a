"""Reads the configuration. Flags override the environment, which overrides the file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from baton.config import GATEWAY, Config, KeyConfig, ModelConfig, overlay
from baton.errors import StartError
from baton.placement.groups import node_of
from baton.placement.machine import Machine
from baton.stages.kinds import names_of, stage_names, written_sections
from baton.validation import did_you_mean, first_mistake

DEFAULT_VOICE, DEFAULT_WHISPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium", "openai/whisper-base"
# The checkpoint names no temperature, and at 1 so small a model rambles.
CHAT: dict[str, Any] = {"override_generation_config": {"temperature": 0.4}}
# Splitting makes a picture 17 views, which takes a CPU most of a minute.
CHAT_ON_CPU = {"mm_processor_kwargs": {"do_image_splitting": False}}
CHAT_CACHE_BYTES, WHISPER_CACHE_BYTES = 200 << 20, 96 << 20  # in 16 bits: one whole context, and four recordings


def load_config(
    file: Path | Mapping[str, Any] | None, models: Sequence[str], replicas: Sequence[str], flags: Mapping[str, Any]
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
        values["models"] = config.models or _default_models(config)
        config = Config(**values)
    except ValidationError as error:
        name, reason = first_mistake(error, Config)
        if name.startswith("api_keys.") and name.rpartition(".")[2] not in KeyConfig.model_fields:
            name = ".".join(name.split(".")[:2])  # what follows may be a key, in the place of a field's name
        raise _invalid(f"{name}: {reason}" if name else reason) from None
    _check_stages(config)
    overrides_models = bool(flags.get("quantization") or environment.get("quantization"))
    changes: dict[str, Any] = {"models": [_overridden(model, counts, overrides_models) for model in config.models]}
    if config.verbose:
        changes["logs"] = config.logs.model_copy(update={"level": "info"})
    return config.model_copy(update=changes)


def config_reader(
    file: Path | None, models: Sequence[str], replicas: Sequence[str], flags: Mapping[str, Any]
) -> Callable[[], Config]:
    """A function that loads the configuration as it is at that time. It refuses a file that has become empty."""
    has_been_filled = False

    def read() -> Config:
        nonlocal has_been_filled
        values = _read_file(file) if file else {}
        if has_been_filled and not values:
            raise StartError(f"The configuration file {file} is empty")
        has_been_filled = bool(values)
        return load_config(values, models, replicas, flags)

    return read


def _default_models(config: Config) -> list[dict[str, Any]]:
    """The models that are served when none is named: small enough for a laptop, and able to do all but embed."""
    group = config.cluster.group_of("chat/ar", "ar")
    has_gpus = Machine.here().gpus or (group and node_of(config.cluster.groups[group]).gpus)
    on_cpu = config.device == "cpu" or not has_gpus
    # These are quick enough on a CPU, and leave even a small GPU to the chat.
    beside_chat = {"device": "cpu"} if config.device == "auto" else {}
    shapes = dict.fromkeys(("ar", "diffusion"), beside_chat)
    # The nodes of a cluster may be unlike this machine.
    is_local = not (config.address or config.cluster.groups)
    widening = 1 if config.dtype == "auto" and is_local and Machine.here().has_bfloat16 else 2
    chat = CHAT | (CHAT_ON_CPU | {"kv_cache_memory_bytes": widening * CHAT_CACHE_BYTES} if on_cpu else {})
    whisper = beside_chat | {"engine": {"kv_cache_memory_bytes": widening * WHISPER_CACHE_BYTES}}
    return [
        {
            "name": "chat",
            "source": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "optional": True,
            "stages": {"ar": {"engine": chat}},
        },
        {"source": "shapes", "options": {"native_size": True}, "stages": shapes},
        {"name": "speech", "source": DEFAULT_VOICE, "optional": True},
        {"name": "whisper", "source": DEFAULT_WHISPER, "optional": True, "stages": {"ar": whisper}},
    ]


def _check_stages(config: Config) -> None:
    """Checks all that depends on the kinds of stage: their sections, the names that those add, and the groups."""
    names = []
    for index, model in enumerate(config.models):
        try:
            names += names_of(model)
        except StartError as error:
            raise _invalid(f"models.{index}.{error}") from None
    for name in names:
        if names.count(name) > 1:
            raise _invalid(f"two models are called {name!r}; tell them apart with NAME=MODEL")
    for key, group in config.cluster.groups.items():
        for index, entry in enumerate(group.stages):
            stage = entry.rpartition("/")[2]
            if entry != GATEWAY and stage not in stage_names():
                advice = did_you_mean(stage, stage_names())
                raise _invalid(f"cluster.groups.{key}.stages.{index}: not a known stage{advice}")


def _invalid(reason: str) -> StartError:
    return StartError(f"Invalid configuration: {reason}")


def _overridden(model: ModelConfig, replicas: Mapping[str, int], drops_quantization: bool) -> ModelConfig:
    """A model's configuration under the flags that apply to every model."""
    stages, written = model.stages, written_sections(model)
    for stage, count in replicas.items():
        most = written[stage].max_replicas if stage in written else None
        stages = overlay(stages, {stage: {"replicas": count, "max_replicas": most and max(most, count)}})
    quantization = None if drops_quantization else model.quantization
    return model.model_copy(update={"stages": stages, "quantization": quantization})


def _read_environment() -> dict[str, Any]:
    try:
        return EnvSettingsSource(Config)()
    except SettingsError as error:
        raise StartError(f"Invalid environment: {error}") from None


def _read_file(file: Path) -> dict[str, Any]:
    """Reads a YAML file. pydantic-settings' own source would take a missing file or a pipe for an empty one."""
    try:
        with file.open("rb") as stream:  # given bytes, an error would quote its line, which may hold a key
            values = yaml.safe_load(stream) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"Cannot read the configuration file {file}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise StartError(f"The configuration file {file} must hold keys and values, such as `models:`")
    return {str(key): value for key, value in values.items()}


def _parse_model(argument: str) -> dict[str, str]:
    name, separator, source = argument.partition("=")
    return {"name": name, "source": source} if separator and not Path(argument).is_dir() else {"source": argument}


def _parse_replicas(argument: str) -> tuple[str, int]:
    stage, _, count = argument.partition("=")
    if stage not in stage_names() or not count.isdecimal() or int(count) < 1:
        stages = ", ".join(stage_names())
        raise StartError(f"--replicas {argument}: expected STAGE=N, with N at least 1 and STAGE one of {stages}")
    return stage, int(count)
