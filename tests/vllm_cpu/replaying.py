"""Requests that join and leave a real engine write the same with and without replay. It takes over its process."""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from vllm import LLMEngine, SamplingParams

from baton.kernels.native.replay import Replay
from baton.models.hub.source import fetch_checkpoint
from baton.stages.ar.engine.arguments import engine_arguments
from baton.vllm_cpu import graphs
from tests.support.meta import stage_spec
from tests.support.servers import SMOLLM

spec = replace(stage_spec(fetch_checkpoint(SMOLLM).folder), dtype=sys.argv[1])
engine = LLMEngine.from_engine_args(engine_arguments(spec, spec.open_family(), Path(tempfile.mkdtemp())))
replayed, replay = [], Replay.__call__
Replay.__call__ = lambda self: replayed.append(self) or replay(self)


def write():
    engine.reset_prefix_cache()
    written = {}
    for step in range(24):
        if step in (0, 4, 8):
            prompt = {"prompt_token_ids": list(range(300 + step, 310 + 2 * step))}
            engine.add_request(str(step), prompt, SamplingParams(temperature=0, max_tokens=14, logprobs=0))
        for output in engine.step():
            written[output.request_id] = output.outputs[0].token_ids, output.outputs[0].cumulative_logprob
    return written


with_replay = write()
assert len(set(replayed)) == 3  # one for each size of batch
replayed.clear()
graphs.is_decode_step = lambda: False
assert write() == with_replay
assert not replayed
os._exit(0)
