"""For a model that takes a hand in sampling."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput


class SamplerWrapper:
    """Samples with `sample`, while vLLM's own sampler still keeps the books."""

    def __init__(self, sampler: Any, sample: Callable[[Tensor, InputBatch], SamplerOutput]) -> None:
        self._sampler, self._sample = sampler, sample

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        return self._sample(logits, batch)
