"""Starts vLLM with the user's, the family's and the stage's own engine arguments."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

import transformers
from pydantic import TypeAdapter, ValidationError
from vllm import AsyncEngineArgs, ModelRegistry
from vllm.reasoning import ReasoningParserManager
from vllm.usage.usage_lib import UsageContext

from baton.config import overlay
from baton.errors import StartError
from baton.models.ar.quantisation import METHODS
from baton.models.ar.scheduler import AsyncFairScheduler, FairScheduler
from baton.models.ar.video import MOST_PIXELS
from baton.models.family import Family
from baton.stages.ar.engine.config_parser import CONFIG_FORMAT
from baton.stages.ar.engine.engine import Engine
from baton.stages.ar.engine.loader import LOAD_FORMAT
from baton.stages.ar.engine.stats import EngineStats
from baton.stages.ar.memory import SEQUENCES, TOKENS, may_read_prompts_whole
from baton.stages.memory import common_tensors
from baton.stages.runtime.spec import ReplicaSpec
from baton.validation import did_you_mean, first_mistake

MEDIA_FOLDER = "media"  # in the scratch folder, and the only one whose files the engine reads for a request
OPTIONS = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
# A family's own class is given prompts that the family has built, and has no layers for adapters.
FOR_OWN_CLASS = {"enable_lora": False, "enable_mm_embeds": False, "enable_prompt_embeds": False, "reasoning_parser": ""}


def engine_arguments(
    spec: ReplicaSpec, family: Family, scratch: Path, transfer: Any = None, for_adapters: Mapping[str, Any] = {}
) -> AsyncEngineArgs:
    """Merges the stage's defaults, the family's, the user's and the plan's. `scratch` must outlast the engine."""
    options, asked = family.engine_options(), spec.section.engine
    required = required_options(spec, family)
    (scratch / MEDIA_FOLDER).mkdir(exist_ok=True)
    required["allowed_local_media_path"] = str(scratch.resolve() / MEDIA_FOLDER)
    if transfer:
        required["kv_transfer_config"] = transfer
    if family.engine_tokenizer:
        required["tokenizer"] = _write_tokenizer(family.engine_tokenizer, family, scratch / "tokenizer")
    on_device = {"enforce_eager": True} if spec.device == "cpu" else options.gpu_defaults
    defaults = {**_stage_defaults(spec, family), **on_device, **options.defaults, **for_adapters}
    if asked.get("attention_backend"):  # vLLM's other name for it, which may not be given as well
        defaults.pop("attention_config", None)
    if "reasoning_parser" in (asked.get("structured_outputs_config") or ()):
        defaults.pop("reasoning_parser", None)
    chosen = {name: _typed(name, value) for name, value in overlay(defaults, asked).items()}
    return AsyncEngineArgs(**{**chosen, **spec.memory_options, **required})


def _stage_defaults(spec: ReplicaSpec, family: Family) -> dict[str, Any]:
    is_parallel = any(spec.section.engine.get(f"{way}_parallel_size", 1) > 1 for way in ("tensor", "pipeline"))
    defaults: dict[str, Any] = {
        "max_model_len": -1,
        # As planned. On a GPU, vLLM would choose by the card: four times the sequences on an H100.
        "max_num_seqs": SEQUENCES[spec.device],
        "max_num_batched_tokens": None if may_read_prompts_whole(spec, family) else TOKENS[spec.device],
        # Left to itself inside an actor, vLLM would ask Ray for more GPUs than the replica was given.
        "distributed_executor_backend": "mp" if is_parallel else "uni",
        "load_format": LOAD_FORMAT,
    }
    if spec.quantization:
        defaults["quantization"] = METHODS[spec.quantization]
    if spec.holder:
        defaults["model_loader_extra_config"] = {"holder": spec.holder, "common": sorted(common_tensors(spec, family))}
    return defaults


def required_options(spec: ReplicaSpec, family: Family) -> dict[str, Any]:
    """The options that the user may not change. Raises if the user's are unknown, or contradict those."""
    asked = spec.section.engine
    required = {
        "model": str(spec.folder),
        "served_model_name": spec.model,
        "dtype": spec.dtype,
        "disable_log_stats": False,
        "enable_logging_iteration_details": True,
        "allowed_media_domains": ["nowhere.invalid"],  # an empty list would allow all
        **({"config_format": CONFIG_FORMAT} if family.engine_config() else {}),
        **(FOR_OWN_CLASS if family.engine_classes else {}),
        **({"enable_lora": True} if spec.section.adapters else {}),
        **family.engine_options().required,
    }
    for caller in spec.callers:
        required |= caller.engine_options
    _check(asked, required)
    if not (family.engine_classes or asked.keys() & {"hf_overrides", "trust_remote_code", "model_impl"}):
        _check_architecture(family.checkpoint.config.get("architectures") or [])
    return required


def _typed(name: str, value: Any) -> Any:
    """Builds an option's configuration class from a mapping, as `vllm serve` does and the engine's arguments do not."""
    kinds: list[Any] = [kind for kind in (OPTIONS[name], *get_args(OPTIONS[name])) if dataclasses.is_dataclass(kind)]
    try:
        return TypeAdapter(kinds[0]).validate_python(value) if kinds and isinstance(value, dict) else value
    except ValidationError as error:
        raise StartError(f"The engine option {name}.{': '.join(first_mistake(error))}") from None


def _write_tokenizer(builder: str, family: Family, folder: Path) -> str:
    resolve_name(builder)(family.checkpoint).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(family.engine_config()))  # vLLM logs errors if there is none
    return str(folder)


def start_engine(arguments: AsyncEngineArgs, stats: EngineStats, failure_file: Path) -> Engine:
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    os.environ.setdefault("VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES", str(2 * 3 * MOST_PIXELS))
    try:
        if arguments.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(arguments.reasoning_parser_plugin)
        # The context chooses the batch limits that `vllm serve` would have on this GPU.
        context = UsageContext.OPENAI_API_SERVER
        config = arguments.create_engine_config(context)
        if (scheduling := config.scheduler_config).scheduler_cls is None:  # only now is that known of every model
            scheduler = AsyncFairScheduler if scheduling.async_scheduling else FairScheduler
            scheduling.scheduler_cls = f"{scheduler.__module__}.{scheduler.__name__}"
        return Engine.from_vllm_config(
            config,
            usage_context=context,
            stat_loggers=[lambda *_: stats],
            enable_log_requests=arguments.enable_log_requests,
        )
    except Exception as error:
        raise StartError(_shorten(failure_file.read_text()) if failure_file.exists() else explain(error)) from error


def explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return _shorten(str(error))
    name, reason = first_mistake(error)
    return _shorten(f"{name}: {reason}" if name else reason)


def _check(asked: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for name, value in asked.items():
        if name not in OPTIONS:
            raise StartError(f"vLLM has no engine option called {name}{did_you_mean(name, OPTIONS)}")
        if name.startswith("allowed_") or (name == "media_io_kwargs" and "image" in (value or ())):
            reason = "the gateway fetches and decodes pictures"
            raise StartError(f"The engine option {name} would not apply, since {reason}")
        if name in required and value != required[name]:
            raise StartError(f"The engine option {name} cannot be set for this model")


def _check_architecture(names: Sequence[str]) -> None:
    """Refuses an unknown architecture, which vLLM would run as whatever its `model_type` suggests."""
    if names and not any(name in ModelRegistry.get_supported_archs() or hasattr(transformers, name) for name in names):
        raise StartError(f"Neither Baton nor vLLM knows the architecture {', '.join(names)}")


def _shorten(message: str) -> str:
    """Drops vLLM's list of every architecture that it knows, and advice to upgrade what Baton pins."""
    return re.sub(r"(Supported architectures:|This could be because).*", "", message, flags=re.DOTALL).strip()
