"""Merges LoRA into a denoiser's weights as they load. diffusers reads the files, so all of its formats work."""

from collections.abc import Iterator, Sequence
from inspect import signature
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.hub.single_file import fetch_file
from baton.models.weights import Tensors
from baton.stages.diffusion.config import Adapter

DENOISER = "transformer"


def merge_into_pipeline(adapters: Sequence[Adapter], pipeline: Any) -> None:
    if adapters:
        names = _attach(adapters, pipeline)
        adapted = [part for part, own in pipeline.get_list_adapters().items() if own]
        pipeline.fuse_lora(components=adapted, adapter_names=names)
        pipeline.unload_lora_weights()


def merge_into_tensors(adapters: Sequence[Adapter], checkpoint: Checkpoint, tensors: Tensors) -> Tensors:
    """Gives a checkpoint's tensors with the adapters in them. It holds only one layer's in float32 at a time."""
    pipeline = _hollow_pipeline(checkpoint)
    names = _attach(adapters, pipeline)
    modules = getattr(pipeline, DENOISER).named_modules(prefix=DENOISER)
    layers = {name: module for name, module in modules if hasattr(module, "base_layer")}
    if unknown := [name for name in layers if f"{name}.weight" not in checkpoint.shapes]:
        raise StartError(f"An adapter is for {unknown[0]}, which the checkpoint does not have as one layer")

    def merged() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            layer, _, kind = name.rpartition(".")
            yield name, _merge(layers[layer], kind, tensor, names) if layer in layers else tensor

    return merged()


def _attach(adapters: Sequence[Adapter], pipeline: Any) -> list[str]:
    """Adds the adapters to a pipeline, each at its weight, and returns the names that it has for them."""
    if not hasattr(pipeline, "load_lora_weights"):
        raise StartError(f"diffusers reads no adapters for a {type(pipeline).__name__}")
    names = [f"adapter_{index}" for index in range(len(adapters))]
    for name, adapter in zip(names, adapters, strict=True):
        file, reason = fetch_file(adapter.source), "it names none of them"
        try:
            pipeline.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=name)
            if any(name in own for own in pipeline.get_list_adapters().values()):
                continue
        except Exception as error:  # each format's converter has its own
            reason = " ".join(str(error).split())[:300]
        raise StartError(f"The adapter {adapter.source} does not match this model's layers: {reason}")
    pipeline.set_adapters(names, [adapter.weight for adapter in adapters])
    return names


def _hollow_pipeline(checkpoint: Checkpoint) -> Any:
    """The checkpoint's pipeline with only a denoiser, whose weights are zeros that take no memory."""
    denoiser_class = resolve_name(f"diffusers:{checkpoint.pipeline[DENOISER][1]}")
    with torch.device("meta"):
        denoiser = denoiser_class.from_config(checkpoint.component(DENOISER).config)
    zeros = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in denoiser.state_dict().items()}
    denoiser.requires_grad_(False).load_state_dict(zeros, assign=True)
    pipeline_class = resolve_name(f"diffusers:{checkpoint.pipeline['_class_name']}")
    return pipeline_class(**dict.fromkeys(signature(pipeline_class).parameters) | {DENOISER: denoiser})


def _merge(layer: Any, kind: str, tensor: Tensor, names: list[str]) -> Tensor:
    """Lends a hollow layer its weight or its bias, and returns what merging makes of that."""
    base, hollow = layer.base_layer, dict(layer.base_layer.named_parameters())
    for name, parameter in hollow.items():
        setattr(base, name, nn.Parameter(tensor.float() if name == kind else parameter.contiguous(), False))
    layer.merged_adapters.clear()
    layer.merge(adapter_names=names)
    merged = getattr(base, kind).data
    for name, parameter in hollow.items():
        setattr(base, name, parameter)
    return merged
