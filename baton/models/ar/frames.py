"""The base for a vLLM model whose step ends in a frame of codes rather than a token.

The engine sees a stand-in token, and the codes leave the worker in the place of that token's top logprobs.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from baton.models.ar.sampler import SamplerWrapper
from baton.models.speech import UTTERANCE_KEY

State = TypeVar("State")


def places_of_rows(batch: InputBatch) -> tuple[np.ndarray, np.ndarray]:
    """For each of a step's rows, its request's slot, and its position in that request."""
    owners = np.repeat(np.arange(batch.num_reqs), batch.num_scheduled_tokens)
    offsets = np.arange(batch.num_tokens) - batch.query_start_loc_np[owners]
    return batch.idx_mapping_np[owners], batch.num_computed_tokens_np[owners] + offsets


def places_of_frames(batch: InputBatch, unwanted: int) -> np.ndarray:
    """The position at which each request's next frame is fed back. One in the middle of a prefill has `unwanted`."""
    lengths = batch.num_computed_tokens_np + batch.num_scheduled_tokens
    return np.where(lengths >= batch.prefill_len_np, lengths, unwanted).astype(np.int64)


class FrameState(DefaultModelState, Generic[State]):
    """Keeps each request's state until the `ar` stage says to forget it: to a worker, preemption looks like the end."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._running: dict[str, tuple[int, str | None, State]] = {}  # by vLLM's id: slot, utterance key, state
        self._kept: dict[str, State] = {}  # by utterance key

    @abstractmethod
    def begin(self, request: NewRequestData) -> State:
        """Creates the state of a new request, which may be one of vLLM's own for warming up."""

    @abstractmethod
    def enter(self, slot: int, state: State, request: NewRequestData) -> None:
        """Called when the request is given a slot, for the first time or again."""

    @abstractmethod
    def pause(self, slot: int, state: State) -> None:
        """Called when the request loses its slot. It may come back."""

    @abstractmethod
    def next_frames(self, hidden: Tensor, batch: InputBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each request's stand-in token, its codes [requests, codes], and whether all was finite."""

    def state_of(self, req_id: str) -> State:
        return self._running[req_id][2]

    def forget(self, key: str) -> int:
        """Drops an utterance's state, and returns how many are still kept."""
        self._kept.pop(key, None)
        return len(self._kept)

    def add_request(self, req_index: int, request: NewRequestData) -> None:
        super().add_request(req_index, request)
        key = (request.sampling_params.extra_args or {}).get(UTTERANCE_KEY)
        state = self._kept[key] if key in self._kept else self.begin(request)
        if key is not None:
            self._kept[key] = state
        self._running[request.req_id] = req_index, key, state
        self.enter(req_index, state, request)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        if req_id in self._running:
            slot, key, state = self._running.pop(req_id)
            if key in self._kept:
                self.pause(slot, state)

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def custom_sampler(self, sampler: Any) -> tuple[SamplerWrapper, None]:
        return SamplerWrapper(sampler, partial(self._sample, sampler.req_states)), None

    def _sample(self, req_states: Any, hidden: Tensor, batch: InputBatch) -> SamplerOutput:
        tokens, codes, is_finite = self.next_frames(hidden, batch)
        row = torch.cat([tokens[:, None], torch.where(is_finite[:, None], codes, -1)], 1)
        sampled, rejected = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            req_states.prefill_len.gpu,
        )
        carrier = LogprobsTensors(row, torch.zeros_like(row, dtype=torch.float32), torch.ones_like(tokens))
        return SamplerOutput(tokens[:, None], carrier, None, sampled, rejected)
