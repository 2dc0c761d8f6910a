"""Each request's positions, bidirectional spans and expert routing.

All three follow from a request's items, which vLLM's prefix cache hashes, so a cache hit is always valid.
"""

from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from baton.models.bagel.ar.layers import Routing
from baton.models.bagel.segments import VAE
from baton.models.family import ONLY_CACHE


class BagelState(DefaultModelState):
    """Gives the model each step's positions and routing. A span is an image's tokens, which share one position."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._spans: dict[str, list[tuple[int, int, str]]] = {}  # first token, last token, kind
        self._exports: set[str] = set()
        # A replayed CUDA graph reads the tensor that it was captured with.
        self._positions = torch.zeros(self.max_num_tokens, dtype=torch.int64, device=self.device)

    def add_request(self, req_index: int, request: NewRequestData) -> None:
        super().add_request(req_index, request)
        if (request.sampling_params.extra_args or {}).get(ONLY_CACHE):
            self._exports.add(request.req_id)
        places = [(feature.mm_position, feature.modality) for feature in request.mm_features]
        spans = [(place.offset, place.offset + place.length - 1, kind) for place, kind in places]
        if spans:
            self._spans[request.req_id] = spans
            # vLLM's own ranges would leave the markers out.
            self.mm_prefix_ranges[request.req_id] = [(first, last) for first, last, _ in spans]

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._spans.pop(req_id, None)
        self._exports.discard(req_id)

    def prepare_inputs(self, batch: InputBatch, req_states: Any) -> dict[str, Any]:
        positions = self._positions[: batch.num_tokens_after_padding].copy_(batch.positions)
        inputs: dict[str, Any] = {"positions": positions}
        if batch.num_tokens > batch.num_reqs and self._exports.issuperset(batch.req_ids):  # never in a CUDA graph
            inputs["only_cache"] = True
        if self._spans:
            lag, is_latent = self._read_spans(batch)
            positions[: batch.num_tokens] -= async_tensor_h2d(lag, device=self.device)
            if is_latent.any():
                inputs["routing"] = self._route(is_latent, batch)
        return inputs

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"positions": self._positions[:num_tokens]}

    def _read_spans(self, batch: InputBatch) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each row, how far its position lags behind its index, and whether it is a latent token."""
        lag, is_latent = np.zeros(batch.num_tokens, np.int64), np.zeros(batch.num_tokens, bool)
        for row, req_id in enumerate(batch.req_ids):
            if spans := self._spans.get(req_id):
                start, stop = batch.query_start_loc_np[row : row + 2]
                indices = batch.num_computed_tokens_np[row] + np.arange(stop - start)
                for first, last, kind in spans:
                    lag[start:stop] += np.clip(indices - first, 0, last - first)
                    if kind == VAE:
                        is_latent[start:stop] |= (first < indices) & (indices < last)
        return lag, is_latent

    def _route(self, is_latent: np.ndarray, batch: InputBatch) -> Routing:
        """Sorts the step's rows by expert. Padding goes to the understanding expert."""
        padding = batch.num_tokens_after_padding - batch.num_tokens
        order = np.argsort(np.pad(is_latent, (0, padding)), kind="stable")
        rows, inverse = async_tensor_h2d(np.stack([order, np.argsort(order)]), device=self.device)
        und_count = len(order) - int(is_latent.sum())
        return Routing(rows[:und_count], rows[und_count:], inverse)
