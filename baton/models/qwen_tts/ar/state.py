"""Qwen3-TTS's decode loop in vLLM: each step ends in a frame, whose codes are part of the next step's row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch

from baton.kernels.graphs import GraphsByBatchSize, ReplaysByBatchSize
from baton.models.ar.frames import FrameState, places_of_frames, places_of_rows
from baton.models.qwen_tts.family import FRAME_TOKEN, SAMPLING, SCRIPT, STOP_TOKEN, VECTOR, SpeechFields
from baton.models.qwen_tts.script import NONE, Script
from baton.models.speech import SPOKEN

CONTROL_CODES, FEWEST_FRAMES = 1024, 2  # the last of the first code's ids, of which only the end may be sampled


@dataclass
class UtteranceState:
    """All the state that is one request's own. It outlives a preemption."""

    seed: int
    sampling: list[float]
    rows: Tensor | None = None  # while it is preempted


class QwenTtsState(FrameState[UtteranceState]):
    """Keeps each request's script, writes its frames into it, and embeds that in the place of the engine's tokens."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._talker, slots = self.model.family.talker, self.max_num_reqs
        self._groups = self._talker.num_code_groups
        # By request slot and position. The last position takes the frames that are not wanted.
        self._rows = torch.zeros(slots, self.max_model_len + 2, 1 + self._groups, dtype=torch.int32, device=self.device)
        self._vectors = torch.zeros(slots, self._talker.hidden_size, dtype=self.dtype, device=self.device)
        self._first_frames, self._vector_rows = np.zeros((2, slots), np.int64)
        self._codes = torch.arange(self._talker.vocab_size, device=self.device)
        self._predict: Callable[..., Tensor] = self.model.predictor
        if self.device.type == "cpu":
            self._predict = ReplaysByBatchSize(self.model.predictor)

    def begin(self, request: NewRequestData) -> UtteranceState:
        parameters = request.sampling_params
        sampling = (parameters.extra_args or {}).get(SAMPLING) or SpeechFields().sampling
        return UtteranceState((parameters.seed or 0) % 2**64, sampling)

    def enter(self, slot: int, state: UtteranceState, request: NewRequestData) -> None:
        """Restores a preempted request's rows, or else lays out its script and any frames of a lost replica."""
        options = request.sampling_params.extra_args or {}
        script, spoken = Script(**options.get(SCRIPT, {})), options.get(SPOKEN, [])
        self._first_frames[slot] = first = request.prompt_len - len(spoken)
        self._vector_rows[slot] = script.vector_row
        if options.get(VECTOR):
            self._vectors[slot] = async_tensor_h2d(np.array(options[VECTOR], np.float32), device=self.device)
        if state.rows is not None:
            self._rows[slot], state.rows = state.rows, None
            return
        rows = np.full(self._rows.shape[1:], NONE, np.int32)
        rows[:, 0] = self.model.family.sizes.tts_pad_token_id
        rows[: len(script.rows)] = np.reshape(script.rows, (-1, 1 + self._groups))
        trailing = script.trailing[: len(rows) - first]
        rows[first : first + len(trailing), 0] = trailing
        rows[first : request.prompt_len, 1:] = np.reshape(spoken, (-1, self._groups))
        self._rows[slot] = async_tensor_h2d(rows, device=self.device)

    def pause(self, slot: int, state: UtteranceState) -> None:
        state.rows = self._rows[slot].clone()

    def prepare_inputs_embeds(self, encoder_inputs: Any, batch: InputBatch, req_states: Any) -> Tensor:
        embedded = self.dummy_inputs_embeds(batch.num_tokens_after_padding)  # the buffer that a CUDA graph reads
        slots, positions = places_of_rows(batch)
        slot, position = async_tensor_h2d(np.stack([slots, positions]), device=self.device)
        embedded[: batch.num_tokens] = self.model.embed_rows(self._rows[slot, position].long())
        for row in np.flatnonzero(positions == self._vector_rows[slots]).tolist():
            embedded[row] += self._vectors[slots[row]]
        return embedded

    def next_frames(self, hidden: Tensor, batch: InputBatch) -> tuple[Tensor, Tensor, Tensor]:
        positions, firsts = places_of_frames(batch, unwanted=-1), self._first_frames[batch.idx_mapping_np]
        inputs = []
        for req_id, frame in zip(batch.req_ids, np.maximum(positions - firsts, 0).tolist(), strict=True):
            state = self.state_of(req_id)  # its chances depend on nothing but the seed and the frame's number
            inputs.append(
                [*state.sampling, *np.random.default_rng([state.seed, frame]).random(self._groups, np.float32)]
            )
        numbers = async_tensor_h2d(np.array(inputs, np.float32), device=self.device)
        first, position = async_tensor_h2d(np.stack([firsts, positions]), device=self.device)[..., None]
        written = self._rows[:, : max(1, positions.max()), 1][batch.idx_mapping]
        is_used, is_banned = self._used(written, first, position), self._banned(position - first)
        codes = self._predict(hidden, is_used, is_banned, numbers[:, : -self._groups], numbers[:, -self._groups :])
        self._rows[batch.idx_mapping, position[:, 0], 1:] = codes.int()
        is_finite = codes[:, 0] >= 0
        has_ended = ~is_finite | (codes[:, 0] == self._talker.codec_eos_token_id)
        return torch.where(has_ended, STOP_TOKEN, FRAME_TOKEN), codes, is_finite

    def _used(self, written: Tensor, first: Tensor, position: Tensor) -> Tensor:
        """Which first codes each request's frames have had so far. Other rows count as one that is banned anyway."""
        places = torch.arange(written.shape[1], device=self.device)
        codes = torch.where(
            (first <= places) & (places < position) & (written >= 0), written, self._talker.codec_pad_id
        )
        return codes.new_zeros(len(codes), len(self._codes), dtype=torch.bool).scatter_(1, codes.long(), True)

    def _banned(self, frames: Tensor) -> Tensor:
        may_end = (self._codes == self._talker.codec_eos_token_id) & (frames >= FEWEST_FRAMES)
        return (self._codes >= len(self._codes) - CONTROL_CODES) & ~may_end

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        self.model.predictor(*self._blank_inputs(len(hidden_states)))
        return True

    def capture_inner_cudagraphs(self, *args: Any, **kwargs: Any) -> None:
        self._predict = GraphsByBatchSize(self.model.predictor, self._blank_inputs(self.max_num_reqs))

    def _blank_inputs(self, batch: int) -> list[Tensor]:
        """Tensors in the shapes of the predictor's inputs."""
        masks = [(len(self._codes), torch.bool)] * 2
        numbers = [(len(SpeechFields().sampling), torch.float32), (self._groups, torch.float32)]
        kinds = [(self._talker.hidden_size, self.dtype), *masks, *numbers]
        return [torch.zeros(batch, width, dtype=dtype, device=self.device) for width, dtype in kinds]
