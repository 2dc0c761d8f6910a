"""How an engine gets its weights: strictly, and from shared memory if the plan says so."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from baton.errors import StartError
from baton.models.ar.quantisation import METHODS
from baton.models.checkpoint import Checkpoint
from baton.models.nn.linear import Linear, Matrix
from baton.stages.runtime.weights.borrowing import Borrower, fill_own, with_memory
from baton.stages.runtime.weights.lease import Lease

LOAD_FORMAT = "baton"
NARROWEST_MATRIX = 16  # vLLM keeps some convolutions as narrower linear layers, and takes views of those as it builds


class Loader(DefaultModelLoader):
    """Borrows the weights if its options have a `holder`'s address and the names of the `common` tensors."""

    def __init__(self, load_config: Any) -> None:
        options = dict(load_config.model_loader_extra_config)
        self._holder, self._common = options.pop("holder", None), frozenset(options.pop("common", ()))
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config=options))

    def create_model(self, *arguments: Any, **options: Any) -> nn.Module:
        with _matrices_on_meta() if self._holder else nullcontext():
            return super().create_model(*arguments, **options)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if not self._holder:
            return self._read(model, model_config)
        checkpoint = Checkpoint(Path(model_config.model))
        if hasattr(model, "weight_table"):
            model.weight_table().verify(checkpoint.shapes)
        borrower = Borrower(model, Lease(self._holder), torch.device(current_platform.device_type))
        borrower.borrow_all("ar", lambda: self._read(model, model_config), checkpoint, self._common)

    def _read(self, model: nn.Module, model_config: Any) -> None:
        """Reads the stage's own tensors. A model that has a `WeightTable` is strict by itself."""
        if self._common:
            fill_own(model, Checkpoint(Path(model_config.model)), self._common)
        elif hasattr(model, "weight_table"):
            super().load_weights(model, model_config)
        else:
            self._read_strictly(model, model_config)

    @torch.no_grad()
    def _read_strictly(self, model: nn.Module, model_config: Any) -> None:
        """Finds the layers that vLLM's own classes leave unfilled, by marking each row with a NaN beforehand."""
        layers = list(model.named_modules()) if model_config.quantization in (None, *METHODS.values()) else []
        marks = {
            f"{name}.{kind}": parameter.view(len(parameter), -1)[:, 0]
            for name, layer in layers
            if isinstance(layer, LinearBase | VocabParallelEmbedding)
            for kind, parameter in layer.named_parameters(recurse=False)
            if parameter.is_floating_point() and parameter.itemsize > 1 and parameter.numel() and not parameter.is_meta
        }
        for mark in marks.values():
            mark.fill_(torch.nan)
        super().load_weights(model, model_config)
        for name, mark in marks.items():
            if mark.isnan().any() and name.endswith(".scales"):
                raise StartError(
                    f"Either the checkpoint lacks a tensor for {name.removesuffix('.scales')}, or the model loads that "
                    "layer in a way of its own and cannot take the option quantization"
                )
            if mark.isnan().any():
                raise StartError(
                    f"The checkpoint lacks a tensor for {name}. "
                    "If the model never uses it, set the engine option load_format to auto"
                )


@contextmanager
def _matrices_on_meta() -> Iterator[None]:
    """Layers built in this block get no memory for their large weights. What they compute, such as rope, is real."""

    def defer(layer: nn.Module, name: str, parameter: Tensor) -> None:
        is_large = isinstance(layer, LinearBase | VocabParallelEmbedding | Linear | Matrix) and parameter.ndim > 1
        if is_large and not parameter.is_meta and min(parameter.shape[-2:]) >= NARROWEST_MATRIX:
            # In place, since a layer may go on to set attributes on the object that it made.
            empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            torch.utils.swap_tensors(parameter, with_memory(parameter, empty))

    with register_module_parameter_registration_hook(defer):
        yield
