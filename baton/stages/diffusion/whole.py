"""One replica of a `Pipeline`, which draws without an `ar` stage. Images take turns in one thread, each whole."""

import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from baton.errors import not_finite
from baton.fairness import FairPool
from baton.models.pipeline import Pipeline
from baton.rpc.messages import Load
from baton.stages.diffusion.adapters import merge_into_pipeline
from baton.stages.diffusion.client import DrawOrder, Picture
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.stages.runtime.worker import Worker, explained
from baton.telemetry.traces import current_trace


class Abandoned(Exception):
    """Ends a pipeline's loop, once nobody waits for its image."""


class PipelineStage(Stage):
    def __init__(self, spec: ReplicaSpec) -> None:
        family = spec.open_family()
        device, dtype = torch.device(spec.device), getattr(torch, spec.dtype)
        adapt = partial(merge_into_pipeline, spec.section.adapters)
        self._pipeline: Pipeline = spec.import_class(family)(family.checkpoint, device, dtype, spec.quantization, adapt)
        self._thread, self._worker = FairPool(1, "draw"), Worker("drawing", device, spec.patience)
        self._requests, self._is_drawing, self._counters = 0, False, Counter(passes=0, images=0)

    async def facts(self) -> object:
        return self._pipeline.facts

    async def draw(self, order: DrawOrder) -> AsyncGenerator[Picture, None]:
        is_over = threading.Event()
        self._requests += 1
        try:
            for index in range(len(order.seeds)):
                work = partial(self._draw, order, index, is_over, time.monotonic())
                yield await self._thread.run(current_trace().share, work)
        finally:
            self._requests -= 1
            is_over.set()

    def _draw(self, order: DrawOrder, index: int, is_over: threading.Event, asked: float) -> Picture:
        began, step = time.monotonic(), ExitStack()

        def before_pass() -> None:
            """Ends one step and begins the next, so that a long drawing is not taken for a frozen one."""
            if is_over.is_set():
                raise Abandoned
            self._counters["passes"] += 1
            step.close()
            step.enter_context(self._worker.stepping())

        self._is_drawing = True
        try:
            with step:
                step.enter_context(self._worker.stepping())
                image = self._pipeline.draw(order.settings, order.size, order.seeds[index], before_pass)
        except Exception as error:
            raise explained(error) from None
        finally:
            self._is_drawing = False
        if not np.isfinite(image).all():
            raise not_finite("image")
        self._counters["images"] += 1
        seconds = {"queue": began - asked, "denoise": time.monotonic() - began}
        return Picture(index, False, 0, (255 * image).round().astype(np.uint8), seconds)

    def load(self) -> Load:
        return Load(int(self._is_drawing), max(self._requests - self._is_drawing, 0), 0, {**self._counters})

    def worked_at(self) -> float:
        return self._worker.worked_at

    async def check_health(self) -> None:
        self._worker.check()


def pipeline_problems(spec: ReplicaSpec) -> list[str]:
    """The inspector of this kind of stage."""
    family = spec.open_family()
    return spec.import_class(family).problems(family.checkpoint)
