"""The attention of vLLM's encoder of sound on our kernel. Importing this file registers it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.whisper import WhisperEncoderAttention

from baton.kernels.native import operations
from baton.kernels.native.library import prefers_native


@WhisperEncoderAttention.register_oot
class NativeEncoderAttention(WhisperEncoderAttention):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, **lengths: Any) -> Tensor:
        """Attends among the tokens of each recording, in [recordings, tokens, heads x head_size]."""
        if lengths or query.ndim != 3 or not prefers_native(query):
            return super().forward(query, key, value, **lengths)
        by_head = (part.unflatten(2, (-1, self.head_size)) for part in (query, key, value))
        attended = [
            operations.attend(queries, keys, values, self.scale)[0].flatten(1)
            for queries, keys, values in zip(*by_head, strict=True)
        ]
        return torch.stack(attended)
