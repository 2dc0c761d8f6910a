"""Lets a model put its own sampling in the place of vLLM's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput


class SamplerWrapper:
    """Samples with `sample`, and leaves all else, such as the requests' state, to vLLM's own sampler."""

    def __init__(self, sampler: Any, sample: Callable[[Tensor, InputBatch], SamplerOutput]) -> None:
        self._sampler, self._sample = sampler, sample

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        return self._sample(logits, batch)
