"""Checks and loads a pipeline's components. Only the classes of diffusers and transformers are ever built."""

from collections import Counter
from importlib import import_module
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from baton.errors import StartError
from baton.models.checkpoint import PIPELINE_INDEX, Checkpoint, variant_of

LIBRARIES = ("diffusers", "transformers")


def pipeline_class(checkpoint: Checkpoint) -> Any:
    return _class_in("diffusers", checkpoint.pipeline.get("_class_name"))


def component_classes(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: _class_in(*checkpoint.pipeline[name][:2]) for name in checkpoint.components}


def _class_in(library: object, name: object) -> Any:
    """A class that `model_index.json` names. A few, such as a safety checker, lie in the module of their pipeline."""
    module = import_module(str(library)) if library in LIBRARIES else getattr(diffusers.pipelines, str(library), None)
    if not isinstance(found := getattr(module, str(name), None), type):
        raise StartError(
            f"{PIPELINE_INDEX} names the class {name} of {library}, which neither diffusers nor transformers has. "
            "Baton runs no code from a checkpoint"
        )
    return found


def tensor_problems(checkpoint: Checkpoint) -> list[str]:
    """The tensors that are misshapen, or missing. The libraries would fill the latter with random values."""
    problems = []
    for part, kind in component_classes(checkpoint).items():
        if issubclass(kind, nn.Module):
            problems += _problems_of(part, _outline(kind, checkpoint.component(part)), checkpoint.component(part))
    return problems


def _outline(kind: Any, files: Checkpoint) -> nn.Module:
    with torch.device("meta"):
        if issubclass(kind, transformers.PreTrainedModel):
            return kind(kind.config_class.from_dict(files.read_json("config.json")))
        return kind.from_config(files.read_json("config.json"))


def _problems_of(part: str, network: nn.Module, files: Checkpoint) -> list[str]:
    """The libraries rename old tensors as they load. So one of an unknown name may stand for one of its shape."""
    if not files.weight_files:
        return [f"The checkpoint has no safetensors file in {part}"]
    wanted = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
    spare = Counter(shape for name, shape in files.shapes.items() if name not in wanted)
    problems = []
    for name, shape in wanted.items():
        if name not in files.shapes and spare[shape]:
            spare[shape] -= 1
        elif name not in files.shapes:
            problems.append(f"The checkpoint lacks the tensor {part}.{name}")
        elif files.shapes[name] != shape:
            problems.append(f"The tensor {part}.{name} has the shape {list(files.shapes[name])}, not {list(shape)}")
    return problems


def load_pipeline(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Loads each component by itself, since each may have another variant of its weights."""
    loaded = {}
    for part, kind in component_classes(checkpoint).items():
        files, options = checkpoint.component(part), {}
        if issubclass(kind, nn.Module):
            options = {
                "dtype": dtype,
                "use_safetensors": True,
                "variant": variant_of(files.weight_files[0].name) or None,
            }
        if issubclass(kind, nn.Module) or kind.__module__.startswith("transformers."):
            options["trust_remote_code"] = False
        loaded[part] = kind.from_pretrained(files.folder, local_files_only=True, **options)
    return pipeline_class(checkpoint).from_pretrained(checkpoint.folder, dtype=dtype, trust_remote_code=False, **loaded)
