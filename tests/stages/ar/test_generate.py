import asyncio
from types import SimpleNamespace

import pytest

from baton.models.family import IS_GUIDE, Generation
from baton.models.prompt import Prompt
from baton.stages.ar.generate import generate


class EngineWithOnePlace:
    """Refuses one sequence of a pair. The other waits for it, as it would in the scheduler."""

    def __init__(self, refuses_guide):
        cache, scheduler = SimpleNamespace(block_size=16, num_gpu_blocks=99), SimpleNamespace(max_num_seqs=2)
        self.vllm_config = SimpleNamespace(cache_config=cache, scheduler_config=scheduler)
        self.refuses_guide, self.waiting, self.aborted = refuses_guide, asyncio.Event(), asyncio.Event()

    async def generate(self, inputs, parameters, request_id):
        if parameters.extra_args[IS_GUIDE] == self.refuses_guide:
            await self.waiting.wait()
            raise OverflowError("the queue is full")
        try:
            self.waiting.set()
            yield await asyncio.Future()
        finally:
            self.aborted.set()


@pytest.mark.parametrize("refuses_guide", [False, True])
def test_the_failure_of_either_sequence_of_a_pair_ends_both(refuses_guide):
    async def run():
        engine = EngineWithOnePlace(refuses_guide)
        generation = Generation(Prompt.of_text(1, 2), max_tokens=4, seed=0, sampling={}, guide=Prompt.of_text(2))
        with pytest.raises(OverflowError, match="queue is full"):
            await anext(generate(engine, generation))
        await engine.aborted.wait()

    asyncio.run(asyncio.wait_for(run(), 60))
