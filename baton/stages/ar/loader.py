"""Loads a model of vLLM's own strictly. vLLM leaves an unfused layer that the checkpoint lacks as unfilled memory."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from baton.errors import StartError

LOAD_FORMAT = "baton"


class StrictLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    @torch.no_grad()
    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """Marks each row beforehand, which holds whatever names the model's own loader reports."""
        layers = [] if model_config.quantization else list(model.named_modules())
        marks = {
            f"{name}.{kind}": parameter.view(len(parameter), -1)[:, 0]
            for name, layer in layers
            if isinstance(layer, LinearBase | VocabParallelEmbedding)
            for kind, parameter in layer.named_parameters(recurse=False)
            if parameter.is_floating_point() and parameter.numel() and not parameter.is_meta
        }
        for mark in marks.values():
            mark.fill_(torch.nan)
        super().load_weights(model, model_config)
        for name, mark in marks.items():
            if mark.isnan().any():
                raise StartError(
                    f"The checkpoint lacks a tensor for {name}. "
                    "If the model never uses it, set the engine option load_format to auto"
                )
