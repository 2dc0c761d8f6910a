"""Which tokens Whisper may write next, as a logits processor of vLLM's. It never waits for the device.

A sequence is an *opening* and then text. The opening has the start token, and for a model of many languages the
language and the task, and then a token against timestamps unless those are wanted. The model may choose the language.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor, LogitsProcRequestState

from baton.models.whisper.family import Whisper

RULES = "whisper"  # in a request's `extra_args`: where its text begins, whether that has timestamps, and its opening
ANY_LANGUAGE = -1
OPENING = 3  # tokens after the start token, at most


def rules_for(text_begins: int, has_timestamps: bool, opening: list[int]) -> dict[str, list[int]]:
    """The `extra_args` of a request. `opening` is the tokens that the model is to write just before its text."""
    return {RULES: [text_begins, has_timestamps, *[0] * (OPENING - len(opening)), *opening]}


class WhisperRules(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._vocabulary = vocabulary = Whisper.at(vllm_config.model_config.model).vocabulary
        self._history = req_states.all_token_ids
        self._requests = np.zeros((req_states.max_num_reqs, 2 + OPENING), np.int64)
        self._tokens = torch.arange(req_states.vocab_size, device=req_states.device)
        self._never, self._never_first, self._is_language = (
            torch.isin(self._tokens, self._tokens.new_tensor(some))
            for some in (vocabulary.never, vocabulary.never_first, list(vocabulary.languages.values()))
        )
        self.apply_staged_writes()

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._requests[req_idx] = (sampling_params.extra_args or {}).get(RULES, 0)
        return True

    def apply_staged_writes(self) -> None:
        self._on_device = torch.tensor(self._requests).to(self._tokens.device, non_blocking=True)

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        slots, last = ctx.expanded_idx_mapping.long(), ctx.pos.long()[:, None]
        begins, has_timestamps, opening = self._on_device[slots].split([1, 1, OPENING], 1)
        written = last + 1 - begins  # tokens of text; negative within the opening
        banned = self._never
        lengths = ctx.seq_lens_upper_bound_np[: len(ctx.idx_mapping_np)]  # which are padded for a CUDA graph
        if (lengths <= self._requests[ctx.idx_mapping_np, 0]).any():  # someone has no text yet
            due = opening.gather(1, (written + OPENING).clamp(0, OPENING - 1))
            is_due = torch.where(due == ANY_LANGUAGE, self._is_language, self._tokens == due)
            banned = torch.where(written < 0, ~is_due, banned | (self._never_first & (written == 0)))
        logits.masked_fill_(banned, -torch.inf)
        if self._requests[ctx.idx_mapping_np, 1].any():
            timed = self._with_timestamp_rules(logits, self._history.gpu[slots].long(), last, written)
            logits = torch.where((has_timestamps == 1) & (written >= 0), timed, logits)
        return logits

    def _with_timestamp_rules(self, logits: Tensor, history: Tensor, last: Tensor, written: Tensor) -> Tensor:
        """Makes each segment begin and end with a timestamp, none of which goes back. `last` indexes `history`."""
        vocabulary, tokens = self._vocabulary, self._tokens
        first, is_timestamp = vocabulary.first_timestamp, tokens >= vocabulary.first_timestamp
        follows_one = (written >= 1) & (history.gather(1, last) >= first)
        has_opened = follows_one & ((written < 2) | (history.gather(1, (last - 1).clamp(min=0)) >= first))
        has_closed = follows_one & ~has_opened
        latest = history.masked_fill(tokens[: history.shape[1]] > last, 0).amax(1, keepdim=True)
        banned = (
            (tokens == vocabulary.no_timestamps)
            | (is_timestamp & (has_opened | (tokens < torch.where(has_closed, latest, latest + 1))))
            | (has_closed & (tokens < vocabulary.end))
            | ((written == 0) & (~is_timestamp | (tokens > first + vocabulary.latest_first_timestamp)))
        )
        logits = logits.masked_fill(banned, -torch.inf)
        prefers_one = logits[:, first:].logsumexp(1, keepdim=True) > logits[:, :first].amax(1, keepdim=True)
        return logits.masked_fill_(prefers_one & ~is_timestamp, -torch.inf)
