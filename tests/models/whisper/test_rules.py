"""Whisper's rules of decoding, against transformers' own, on random logits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, generation
from vllm import SamplingParams

from baton.models.hub.source import fetch_checkpoint
from baton.models.whisper.ar.rules import ANY_LANGUAGE, WhisperRules, rules_for
from baton.models.whisper.ar.segments import read_spans

START, TRANSCRIBE, NO_TIMESTAMPS, VOCABULARY = 50258, 50359, 50363, 51865


def test_a_batch_with_and_without_timestamps_takes_the_tokens_that_transformers_allows():
    folder = fetch_checkpoint("openai/whisper-tiny").folder
    config, history = GenerationConfig.from_pretrained(folder), torch.full((2, 80), START)
    state = SimpleNamespace(
        device="cpu", max_num_reqs=2, vocab_size=VOCABULARY, all_token_ids=SimpleNamespace(gpu=history)
    )
    rules = WhisperRules(SimpleNamespace(model_config=SimpleNamespace(model=str(folder))), state)
    openings, theirs = [[ANY_LANGUAGE, TRANSCRIBE], [50260, TRANSCRIBE, NO_TIMESTAMPS]], []
    for slot, opening in enumerate(openings):
        begins = 1 + len(opening)
        rules.add_request(slot, SamplingParams(extra_args=rules_for(begins, slot == 0, opening)))
        theirs.append(
            generation.LogitsProcessorList(
                [
                    generation.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begins),
                    generation.SuppressTokensLogitsProcessor(config.suppress_tokens),
                    *([generation.WhisperTimeStampLogitsProcessor(config, begins)] if slot == 0 else []),
                ]
            )
        )
    rules.apply_staged_writes()
    torch.manual_seed(0)
    for last in range(79):
        logits = 3 * torch.randn(2, VOCABULARY)
        logits[:, NO_TIMESTAMPS + 1 :] -= torch.linspace(0, 12, 1501) + 4 * torch.randn(1) - 6
        step = {"idx_mapping_np": np.arange(2), "seq_lens_upper_bound_np": np.array([last + 1, last + 1, 0, 0])}
        context = SimpleNamespace(expanded_idx_mapping=torch.arange(2), pos=torch.full((2,), last), **step)
        ours = rules.apply(logits.clone(), context)
        for slot, opening in enumerate(openings):
            if last >= len(opening):
                assert torch.equal(ours[slot], theirs[slot](history[slot, None, : last + 1], logits[slot, None])[0])
        history[:, last + 1] = ours.argmax(1)
    assert history[0, 1] in torch.tensor(list(config.lang_to_id.values()))
    assert (history[0, 2], history[1, 1:4].tolist()) == (TRANSCRIBE, openings[1])
    assert 6 < (history[0] > NO_TIMESTAMPS).sum() < 70


@pytest.mark.parametrize(
    ("tokens", "spans", "heard"),
    [
        ([100, 1, 150, 150, 2, 200], [(0, 1), (1, 2)], 9),
        ([150, 1, 200], [(1, 2)], 9),
        ([100, 1, 150, 160], [(0, 1)], 1),
        ([100, 1, 150, 150, 2], [(0, 1)], 1),
        ([100, 1, 2], [(0, 9)], 9),
        ([100, 1, 999], [(0, 9)], 9),
        ([], [(0, 9)], 9),
    ],
)
def test_a_segment_that_is_left_open_is_heard_again(tokens, spans, heard):
    found, until = read_spans(tokens, first_timestamp=100, seconds=9)
    assert ([span[:2] for span in found], until) == (spans, heard)
