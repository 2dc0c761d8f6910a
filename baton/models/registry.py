"""The families that Baton knows. Another package adds one through the entry point group `baton.families`."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family, VllmFamily
from baton.models.hub.source import Source, locate
from baton.validation import first_mistake

BUILT_IN = [
    "baton.models.bagel.family:Bagel",
    "baton.models.mammoth.family:Mammoth",
    "baton.models.minicpm.family:MiniCpm",
    "baton.models.piper.family:Piper",
    "baton.models.qwen_image.family:QwenImage",
    "baton.models.qwen_tts.family:QwenTts",
    "baton.models.voxtral.family:Voxtral",
    "baton.models.whisper.family:Whisper",
    "baton.models.z_image.family:ZImage",
    "baton.models.any_pipeline.family:AnyPipeline",  # after the families that serve a pipeline in stages
]


def families() -> list[type[Family]]:
    """All families, in the order in which they are asked whether they recognise a checkpoint."""
    added = [entry.load() for entry in entry_points(group="baton.families")]
    return [*added, *map(resolve_name, BUILT_IN), VllmFamily]


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any] | None = None) -> Family:
    family = _recognise(checkpoint)(checkpoint)
    try:
        family.options = type(family.options).model_validate(options or {})
    except ValidationError as error:
        name, reason = first_mistake(error, type(family.options))
        raise StartError(f"options.{name}: {reason}") from None
    return family


def locate_model(source: str, revision: str | None = None) -> Source:
    return locate(source, revision, _extra_files, _repairs)


def _extra_files(checkpoint: Checkpoint) -> Sequence[str]:
    """Nobody could recognise a checkpoint whose configuration is still to be repaired."""
    return () if "config.json" in _repairs(checkpoint, ()) else _recognise(checkpoint).extra_files(checkpoint)


def _repairs(checkpoint: Checkpoint, weight_files: Collection[str]) -> Mapping[str, str | None]:
    return next(filter(None, (family.repairs(checkpoint, weight_files) for family in families())), {})


def _recognise(checkpoint: Checkpoint) -> type[Family]:
    for family in families():
        if family.recognises(checkpoint):
            return family
    raise StartError(f"{checkpoint.folder} is not a checkpoint: it has no config.json or model_index.json")
