"""How an engine gets its weights: strictly, and from shared memory if the plan says so."""

from collections.abc import Iterator
from contextlib import contextmanager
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

STRICT_FORMAT, SHARED_FORMAT = "baton", "baton_shared"
NARROWEST_MATRIX = 16  # vLLM keeps some convolutions as narrower linear layers, and takes views of those as it builds


class StrictLoader(DefaultModelLoader):
    """For a class of vLLM's own, in which a layer that the checkpoint lacks would be left as unfilled memory."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    @torch.no_grad()
    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """Marks each row beforehand, which holds whatever names the model's own loader reports."""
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


class SharingLoader(StrictLoader):
    """Borrows the weights. Its options are the `holder`'s address, and the names of the `common` tensors."""

    def __init__(self, load_config: Any) -> None:
        options = dict(load_config.model_loader_extra_config)
        self._holder, self._common = options.pop("holder"), frozenset(options.pop("common"))
        super().__init__(replace(load_config, model_loader_extra_config=options))

    def create_model(self, *arguments: Any, **options: Any) -> nn.Module:
        with _matrices_on_meta():
            return super().create_model(*arguments, **options)

    def load_weights(self, model: Any, model_config: Any) -> None:
        checkpoint = Checkpoint(Path(model_config.model))
        has_table = hasattr(model, "weight_table")
        if has_table:
            model.weight_table().verify(checkpoint.shapes)

        def load_own() -> None:
            if self._common:
                fill_own(model, checkpoint, self._common)
            elif has_table:
                DefaultModelLoader.load_weights(self, model, model_config)
            else:
                StrictLoader.load_weights(self, model, model_config)

        device = torch.device(current_platform.device_type)
        Borrower(model, Lease(self._holder), device).borrow_all("ar", load_own, checkpoint, self._common)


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
