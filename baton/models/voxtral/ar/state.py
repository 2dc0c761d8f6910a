"""Voxtral's decode loop in vLLM: each step ends in a frame, whose codes are the next step's input."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch

from baton.kernels.graphs import GraphsByBatchSize
from baton.models.ar.frames import FrameState, places_of_frames, places_of_rows
from baton.models.speech import SPOKEN
from baton.models.voxtral.family import FRAME_TOKEN, STOP_TOKEN
from baton.models.voxtral.sizes import EMPTY, END


@dataclass
class UtteranceState:
    """All the state that is one request's own. It outlives a preemption."""

    generator: torch.Generator
    cfg_alpha: float
    noise: list[np.ndarray] = field(default_factory=list)
    frames: Tensor | None = None  # while it is preempted

    def inputs(self, frame: int, values: int) -> np.ndarray:
        """The solver's inputs for a frame: `values` numbers of noise, then `cfg_alpha`.

        The noise is drawn a frame at a time, since a longer draw, cut up, gives other numbers.
        """
        while len(self.noise) <= frame:
            drawn = torch.randn((1, values), generator=self.generator, dtype=torch.float32, device="cpu")
            self.noise.append(np.append(drawn.numpy(), np.float32(self.cfg_alpha)))
        return self.noise[frame]


class VoxtralState(FrameState[UtteranceState]):
    """Runs the solver in the place of a sampler, and keeps each request's frames to feed them back."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._acoustic_codes = self.model.sizes.codes.acoustic
        # By request slot, and by the position at which a frame is fed back. No frame has position 0.
        shape = (self.max_num_reqs, self.max_model_len + 1, 1 + self._acoustic_codes)
        self._frames = torch.zeros(shape, dtype=torch.int16, device=self.device)
        self._prompt_lengths = np.zeros(self.max_num_reqs, np.int64)
        self._solve: Callable[..., Tensor] = self.model.solver

    def begin(self, request: NewRequestData) -> UtteranceState:
        parameters = request.sampling_params
        generator = torch.Generator("cpu").manual_seed(parameters.seed or 0)
        return UtteranceState(generator, (parameters.extra_args or {}).get("cfg_alpha", 1.0))

    def enter(self, slot: int, state: UtteranceState, request: NewRequestData) -> None:
        """Restores a preempted request's frames, or else stores any that another replica wrote.

        The prompt then ends in stand-ins for those.
        """
        spoken = (request.sampling_params.extra_args or {}).get(SPOKEN, [])
        first_frame = request.prompt_len - len(spoken)
        self._prompt_lengths[slot] = first_frame
        if state.frames is not None:
            self._frames[slot] = state.frames
            state.frames = None
        elif spoken:
            frames = async_tensor_h2d(np.array(spoken, np.int16), device=self.device)
            self._frames[slot, first_frame : request.prompt_len] = frames

    def pause(self, slot: int, state: UtteranceState) -> None:
        state.frames = self._frames[slot].clone()

    def prepare_inputs_embeds(self, encoder_inputs: Any, batch: InputBatch, req_states: Any) -> Tensor:
        """Embeds the step's tokens, and puts each frame's own embedding in the place of its stand-in token's."""
        embedded = super().prepare_inputs_embeds(encoder_inputs, batch, req_states)
        rows, (slots, positions) = np.arange(batch.num_tokens), places_of_rows(batch)
        is_frame = positions >= self._prompt_lengths[slots]
        if is_frame.any():
            indices = np.stack([rows, slots, positions])[:, is_frame].copy()
            row, slot, position = async_tensor_h2d(indices, device=self.device)
            embedded[row] = self.model.embed_frames(self._frames[slot, position])
        return embedded

    def next_frames(self, hidden: Tensor, batch: InputBatch) -> tuple[Tensor, Tensor, Tensor]:
        positions = places_of_frames(batch, unwanted=0)
        frame_numbers = np.maximum(positions - self._prompt_lengths[batch.idx_mapping_np], 0).tolist()
        inputs = [
            self.state_of(req_id).inputs(number, self._acoustic_codes)
            for req_id, number in zip(batch.req_ids, frame_numbers, strict=True)
        ]
        noise, cfg_alpha = async_tensor_h2d(np.stack(inputs), device=self.device).split(self._acoustic_codes, 1)
        codes = self._solve(hidden, noise, cfg_alpha)
        self._frames[batch.idx_mapping, async_tensor_h2d(positions, device=self.device)] = codes.to(torch.int16)
        semantic = codes[:, 0]
        return torch.where(semantic <= END, STOP_TOKEN, FRAME_TOKEN), codes, semantic != EMPTY

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        self.model.solver(*self._blank_inputs(len(hidden_states)))
        return True

    def capture_inner_cudagraphs(self, *args: Any, **kwargs: Any) -> None:
        self._solve = GraphsByBatchSize(self.model.solver, self._blank_inputs(self.max_num_reqs))

    def _blank_inputs(self, batch: int) -> list[Tensor]:
        """Zeros in the shapes of the solver's inputs: hidden states, noise and `cfg_alpha`."""
        kinds = [(self.inputs_embeds_size, self.dtype), (self._acoustic_codes, torch.float32), (1, torch.float32)]
        return [torch.zeros(batch, width, dtype=dtype, device=self.device) for width, dtype in kinds]
