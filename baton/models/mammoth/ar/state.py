"""Which tokens each request may take: text for a chat; for a grid, its cells and line ends, under guidance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from baton.models.ar.sampler import SamplerWrapper
from baton.models.family import IS_GUIDE, PAIR_KEY
from baton.models.mammoth.family import COLUMNS, SCALE

NO_SLOT = -1  # indexes a spare last entry, whose row is never in a batch


@dataclass(frozen=True)
class StepPlan:
    """The rows of a step's logits, by what becomes of them."""

    chats: np.ndarray
    grids: np.ndarray  # those that choose a cell or a line end
    idle: np.ndarray  # grid rows whose own token is not used
    guides: np.ndarray  # for each of `grids`, the row of its guide, or itself
    ends_line: np.ndarray  # for each of `grids`
    scales: np.ndarray  # for each of `grids`
    leaders: np.ndarray  # for every row, the one whose token it takes
    is_alone: np.ndarray  # for every row, whether it would sample, but its partner cannot


class MammothState(DefaultModelState):
    """Restricts each request's logits to the tokens that it may take, and gives a guide its partner's token."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        slots = self.max_num_reqs
        self._columns = np.zeros(slots, np.int64)  # a chat has 0 columns
        self._prompt_lengths = np.zeros(slots, np.int64)
        self._scales = np.ones(slots, np.float32)
        self._is_guide = np.zeros(slots, bool)
        self._partners = np.arange(slots)  # a sequence without guidance is its own
        self._members: dict[tuple[str, bool], int] = {}  # slots, by pair and by whether it is the guide
        self._memberships: dict[str, tuple[str, bool]] = {}  # each paired request's key in `_members`
        self._step: StepPlan | None = None

    def add_request(self, slot: int, request: NewRequestData) -> None:
        super().add_request(slot, request)
        options = request.sampling_params.extra_args or {}
        self._columns[slot] = options.get(COLUMNS, 0)
        self._prompt_lengths[slot] = request.prompt_len
        self._scales[slot] = options.get(SCALE, 1)
        self._is_guide[slot] = options.get(IS_GUIDE, False)
        self._partners[slot] = slot
        if PAIR_KEY in options:
            pair, is_guide = options[PAIR_KEY], options[IS_GUIDE]
            self._memberships[request.req_id] = pair, is_guide
            self._members[pair, is_guide] = slot
            partner = self._members.get((pair, not is_guide), NO_SLOT)
            self._partners[slot] = partner
            if partner != NO_SLOT:
                self._partners[partner] = slot

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        if membership := self._memberships.pop(req_id, None):
            partner = self._partners[self._members.pop(membership)]
            if partner != NO_SLOT:
                self._partners[partner] = NO_SLOT

    def prepare_inputs(self, batch: InputBatch, req_states: Any) -> dict[str, Any]:
        self._step = self._plan(batch) if self._columns[batch.idx_mapping_np].any() else None
        return super().prepare_inputs(batch, req_states)

    def compute_sample_logits(self, hidden: Tensor) -> Tensor:
        """The logits of a step, with guidance applied to its grids. Each head is read only if a request needs it."""
        step = self._step
        if step is None:
            return self.model.compute_logits(hidden)
        logits = hidden.new_full((len(hidden), self.model_config.get_vocab_size()), -torch.inf, dtype=torch.float32)
        if len(step.chats):
            chats = self._to_device(step.chats)
            logits[chats] = self.model.compute_logits(hidden[chats]).float()
        family = self.model.family
        first = family.sizes.language.text_vocabulary  # the id of the generation head's first token
        logits[:, family.end_of_line].index_fill_(0, self._to_device(step.idle), 0)  # a sampler needs one candidate
        grids, guides, ends_line = self._to_device(np.stack([step.grids, step.guides, step.ends_line]))
        cells = slice(family.visual_tokens.start, family.visual_tokens.stop)
        cell_logits = self.model.compute_gen_logits(hidden)[:, cells.start - first : cells.stop - first].float()
        guided = torch.lerp(cell_logits[guides], cell_logits[grids], self._to_device(step.scales)[:, None])
        logits[grids, cells] = guided.masked_fill(ends_line[:, None] == 1, -torch.inf)
        logits[grids, family.end_of_line] = torch.where(ends_line == 1, 0.0, -torch.inf)
        return logits

    def custom_sampler(self, sampler: Any) -> tuple[SamplerWrapper, None]:
        """Wraps vLLM's sampler, so that a guide takes its partner's token and a sequence that is alone takes none."""

        def sample(logits: Tensor, batch: InputBatch) -> SamplerOutput:
            output = sampler(logits, batch)
            if self._step is not None:
                leaders, is_alone = self._to_device(np.stack([self._step.leaders, self._step.is_alone]))
                output.sampled_token_ids = output.sampled_token_ids[leaders]
                output.num_sampled -= is_alone
                output.num_rejected += is_alone  # the runner then steps back over that token, as the scheduler does
            return output

        return SamplerWrapper(sampler, sample), None

    def _plan(self, batch: InputBatch) -> StepPlan:
        """Sorts a step's rows. A row advances only if both it and its partner have finished their prefill."""
        slots = batch.idx_mapping_np
        rows = np.arange(batch.num_reqs)
        lengths = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        is_ready = lengths >= batch.prefill_len_np
        ready_rows = np.full(self.max_num_reqs + 1, -1)  # by slot; -1 unless it is in the step and ready
        ready_rows[slots[is_ready]] = rows[is_ready]
        partners = ready_rows[self._partners[slots]]
        advances = is_ready & (partners >= 0)
        columns = self._columns[slots]
        is_guide = self._is_guide[slots]
        grids = np.flatnonzero((columns > 0) & advances & ~is_guide)
        written = (lengths - self._prompt_lengths[slots])[grids]
        return StepPlan(
            chats=np.flatnonzero(columns == 0),
            grids=grids,
            idle=np.setdiff1d(np.flatnonzero(columns), grids),
            guides=partners[grids],
            ends_line=written % (columns[grids] + 1) == columns[grids],
            scales=self._scales[slots[grids]],
            leaders=np.where(advances & is_guide, partners, rows),
            is_alone=is_ready & ~advances,
        )

    def _to_device(self, array: np.ndarray) -> Tensor:
        return async_tensor_h2d(array, device=self.device)
