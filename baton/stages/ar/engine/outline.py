"""The class that vLLM would build for a checkpoint, on the meta device, and what it would find wrong in the tensors."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.stages.ar.engine.arguments import engine_arguments, explain, required_options
from baton.stages.runtime.spec import ReplicaSpec

SHAPING_OPTIONS = (
    "hf_overrides",
    "max_model_len",
    "trust_remote_code",
    "model_impl",
    "config_format",
    "tokenizer_mode",
    "limit_mm_per_prompt",
    "language_model_only",
)


def engine_problems(spec: ReplicaSpec) -> list[str]:
    """The `ar` stage's inspector: checks its options, and lists the tensors that would stop its start."""
    family = spec.open_family()
    required_options(spec, family)
    # The other options are about devices that are not there, and do not change what the checkpoint must have.
    kept = {name: value for name, value in spec.section.engine.items() if name in SHAPING_OPTIONS}
    spec = replace(spec, section=spec.section.model_copy(update={"engine": kept}))
    if quantisation := family.checkpoint.config.get("quantization_config"):
        if _lacks_quantisation(spec):
            method = quantisation.get("quant_method")
            return [f"The checkpoint is quantised with {method}, which vLLM cannot read. Serve the unquantised one"]
        raise ValueError("it is quantised")
    with engine_model(spec) as model:
        if hasattr(model, "weight_table"):
            return model.weight_table().problems(family.checkpoint.shapes)
        return loading_problems(model, family.checkpoint)


def _lacks_quantisation(spec: ReplicaSpec) -> bool:
    """Asks vLLM, since its methods also read checkpoints that are marked with other names."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            engine_arguments(spec, spec.open_family(), Path(folder)).create_model_config()
        except ValueError as error:
            return "Unknown quantization method" in str(error)
    return False


@contextmanager
def engine_model(spec: ReplicaSpec) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            config = engine_arguments(spec, spec.open_family(), Path(folder)).create_engine_config()
        except (ValueError, OSError) as error:
            if re.search("GPU|CPU|cpu", str(error)):  # it may well work on the device that it is meant for
                raise
            raise StartError(explain(error)) from error
        stack.enter_context(set_current_vllm_config(config))
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            initialize_model_parallel()
            with torch.device("meta"):
                yield initialize_model(config)
        finally:
            cleanup_dist_env_and_memory()


@torch.no_grad()
def loading_problems(model: Any, checkpoint: Checkpoint) -> list[str]:
    """Loads empty tensors into a model that has no `WeightTable`, and lists what it refuses or leaves unfilled."""
    given, counted = Counter[str](), set()
    current = ""  # the tensor that is being loaded

    def counting(name: str, load: Callable[..., Any]) -> Callable[..., Any]:
        def count(parameter: Tensor, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            given[name] += tensor.numel()
            return load(parameter, tensor, *args, **kwargs)

        return count

    def tensors() -> Iterator[tuple[str, Tensor]]:
        nonlocal current
        for name, shape in checkpoint.shapes.items():
            current = f"{name} of the shape {list(shape)}"
            yield name, torch.zeros((), device="cpu").expand(shape)  # norms are built on the CPU, even here

    parameters: dict[str, nn.Parameter | Any] = dict(model.named_parameters())
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and f"{name}.weight" in parameters:
            layer.weight.weight_loader = counting(f"{name}.weight", layer.weight.weight_loader)
            counted.add(f"{name}.weight")
    try:
        loaded = model.load_weights(tensors())
    except (AssertionError, ValueError, KeyError, IndexError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower() or not current:
            raise
        return [f"The model has no place for the tensor {current}"]
    problems = [f"The checkpoint lacks a tensor for {name}" for name in parameters if loaded and name not in loaded]
    for name in sorted(counted):
        if given[name] not in (0, parameters[name].numel()):
            shape = list(parameters[name].shape)
            problems.append(f"The tensors for {name} are incomplete or misshapen: it has {shape}")
    return problems
