import queue
import threading
from functools import partial

import torch

from baton.models.bagel.fields import DrawFields
from baton.models.bagel.painter import BagelPainter
from baton.models.bagel.settings import Settings
from baton.models.checkpoint import Checkpoint
from baton.models.painter import Context
from baton.models.size import Size
from baton.stages.diffusion.runner import Job, Runner
from tests.support.servers import BAGEL


def test_a_slow_decode_does_not_hold_up_the_steps_of_another_job():
    painter = BagelPainter.load(Checkpoint(BAGEL), torch.device("cpu"), torch.float32)
    steps, last_step, ends = iter(range(40)), threading.Event(), queue.SimpleQueue()
    painter.denoiser.register_forward_hook(lambda *_: last_step.set() if next(steps) == 29 else None)
    painter.vae.register_forward_hook(lambda *_: ends.put(last_step.wait(60)))
    runner = Runner(painter, torch.device("cpu"), step_tokens=1000)
    for points in (2, 31):
        settings = Settings.of(DrawFields(num_inference_steps=points, cfg_text_scale=1))
        runner.submit(
            Job(partial(painter.start, settings, [Context((), 0)], Size(16, 16), 0), 0, lambda *_: None, ends.put)
        )
    assert [ends.get(timeout=120) for _ in range(4)] == [True, None, True, None]


def test_a_job_that_runs_out_of_memory_fails_alone():
    def run_out(module, inputs):
        if max(map(len, inputs[0])) > 4:
            raise torch.OutOfMemoryError
        all_came.wait(60)

    painter = BagelPainter.load(Checkpoint(BAGEL), torch.device("cpu"), torch.float32)
    all_came, ends, images = threading.Event(), queue.SimpleQueue(), queue.SimpleQueue()
    painter.denoiser.register_forward_pre_hook(run_out)
    runner = Runner(painter, torch.device("cpu"), step_tokens=1000)
    settings = Settings.of(DrawFields(num_inference_steps=5, cfg_text_scale=1))
    for side in (32, 64, 32):
        start = partial(painter.start, settings, [Context((), 0)], Size(side, side), 0)
        runner.submit(Job(start, 0, lambda pixels, *_: images.put(pixels.astype(int)), ends.put))
    all_came.set()
    failure, *others = (ends.get(timeout=120) for _ in range(3))
    assert (failure.code, others) == ("out_of_memory", [None, None])
    assert abs(images.get() - images.get()).max() <= 1
    runner.check()
