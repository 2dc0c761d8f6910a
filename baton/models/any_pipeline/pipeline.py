"""Runs a pipeline of diffusers', and those for its other tasks, which share its components."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

import diffusers
import numpy as np
import torch
from torch import nn

from baton.errors import BadRequest, StartError, first_of
from baton.kernels.quantisation import STORED, fill_quantised
from baton.models.any_pipeline.components import load_pipeline, pipeline_class, tensor_problems
from baton.models.any_pipeline.family import DENOISERS, DRAW, EDIT, INPAINT, QUANTISED, USUAL_SIDE, Facts, Settings
from baton.models.checkpoint import Checkpoint
from baton.models.nn.linear import adopt_projections, projections
from baton.models.nn.network import tune
from baton.models.pipeline import Pipeline
from baton.models.size import Size

FINDERS = {DRAW: "AutoPipelineForText2Image", EDIT: "AutoPipelineForImage2Image", INPAINT: "AutoPipelineForInpainting"}


class DiffusersPipeline(Pipeline):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None,
        adapt: Callable[[Any], None],
    ) -> None:
        if problems := self.problems(checkpoint):
            raise StartError(first_of(problems))
        loaded = load_pipeline(checkpoint, dtype)
        adapt(loaded)
        self._by_task = _by_task(loaded)
        self._denoisers = {name: found for name in DENOISERS if (found := getattr(loaded, name, None))}
        for name, denoiser in self._denoisers.items():
            adopt_projections(denoiser.requires_grad_(False), name, QUANTISED)
            if quantization:
                _quantise(denoiser, STORED[quantization])
        loaded.to(device)
        for denoiser in self._denoisers.values():
            tune(denoiser)
        tasks = {task: _arguments(pipeline) for task, pipeline in self._by_task.items()}
        self.facts = Facts(_default_size(loaded), _stride(loaded), tasks)

    @classmethod
    def problems(cls, checkpoint: Checkpoint) -> list[str]:
        kind = pipeline_class(checkpoint)
        taken = _arguments(kind).keys()
        if not {"prompt", "generator", "output_type"} <= taken or taken & {"num_frames", "audio_length_in_s"}:
            return [f"A {kind.__name__} does not draw pictures from a prompt"]
        if not checkpoint.components.keys() & DENOISERS:
            return [f"A {kind.__name__} has no component called {' or '.join(DENOISERS)}"]
        return tensor_problems(checkpoint)

    @torch.inference_mode()
    def draw(self, settings: Settings, size: Size, seed: int, before_pass: Callable[[], None]) -> np.ndarray:
        hooks = [one.register_forward_pre_hook(lambda *_: before_pass()) for one in self._denoisers.values()]
        try:
            noise = torch.Generator("cpu").manual_seed(seed)
            return self._by_task[settings.task](**settings.arguments, generator=noise, output_type="np").images[0]
        except ValueError as error:  # with which pipelines refuse their arguments
            raise BadRequest(f"This model's pipeline refuses the request: {error}") from None
        finally:
            for hook in hooks:
                hook.remove()


def _by_task(loaded: Any) -> dict[str, Any]:
    """The pipeline for each task that has one. The checkpoint's own does the task that its arguments show."""
    taken = _arguments(loaded)
    found = {INPAINT if "mask_image" in taken else EDIT if "image" in taken else DRAW: loaded}
    for task, finder in FINDERS.items():
        with suppress(ValueError):  # diffusers has none
            found[task] = found.get(task) or getattr(diffusers, finder).from_pipe(loaded)
    for pipeline in found.values():
        pipeline.set_progress_bar_config(disable=True)
    return found


def _arguments(pipeline: Any) -> Mapping[str, float | None]:
    defaults = {name: one.default for name, one in signature(pipeline.__call__).parameters.items()}
    return {name: default if isinstance(default, int | float) else None for name, default in defaults.items()}


def _default_size(pipeline: Any) -> Size:
    """The size that a pipeline draws if it is told none: it says so itself, or else its denoiser does, in cells."""
    arguments, denoiser = _arguments(pipeline), next(filter(None, (getattr(pipeline, one, None) for one in DENOISERS)))
    cells = getattr(pipeline, "default_sample_size", None) or denoiser.config.get("sample_size")
    side = cells * pipeline.vae_scale_factor if isinstance(cells, int) and hasattr(pipeline, "vae") else USUAL_SIDE
    return Size(int(arguments.get("height") or side), int(arguments.get("width") or side))


def _stride(pipeline: Any) -> int:
    """The pixels that a side must be a multiple of. Some pipelines count their denoiser's patch in, and some do not."""
    processor, denoiser = getattr(pipeline, "image_processor", None), getattr(pipeline, "transformer", None)
    patch = denoiser.config.get("patch_size") if denoiser else None
    token = getattr(pipeline, "vae_scale_factor", 8) * (patch if isinstance(patch, int) else 1)
    return math.lcm(8, token, processor.config.vae_scale_factor if processor else 1)


def _quantise(denoiser: nn.Module, stored: torch.dtype) -> None:
    for layer in projections(denoiser):
        weight = layer.weight.data
        layer.quantise(stored)
        fill_quantised(layer.weight.data, layer.scales.data, weight)
