"""Runs a painter: one thread takes steps, and another decodes, so that a decode does not hold up other jobs."""

import copy
import math
import queue
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from baton.errors import not_finite
from baton.fairness import Share
from baton.models.nn.forecast import Forecaster, skipped_steps
from baton.models.painter import Canvas, Painter
from baton.stages.diffusion.scheduler import StepScheduler
from baton.stages.runtime.worker import Worker, explained


@dataclass(eq=False)
class Job:
    """One image. Its callbacks run in the decoding thread, in order."""

    start: Callable[[], Canvas]
    previews: int
    on_pixels: Callable[[np.ndarray, bool, int, float], object]  # with: is a preview, steps done, seconds to decode
    on_end: Callable[[Exception | None], object]  # once, when the device no longer reads the job's contexts
    stride: int = 1
    share: Share = field(default_factory=Share)
    is_cancelled: bool = False
    error: Exception | None = None


def preview_steps(steps: int, previews: int) -> set[int]:
    """The steps after which to show a preview: evenly spaced, and fewer if the steps are few."""
    return {math.ceil(steps * index / (previews + 1)) for index in range(1, previews + 1)}


class Runner:
    def __init__(
        self, painter: Painter, device: torch.device, step_tokens: int, patience: float = 600, shares_cores: bool = True
    ) -> None:
        self.counters = Counter(passes=0, steps=0, branches=0, images=0)
        self._painter, self._device = painter, device
        self._stepper = Worker("denoising", device, patience, shares_cores)
        self._decoding = Worker("decoding", device, patience, shares_cores)
        self._inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._canvases: dict[Job, Canvas] = {}
        self._scheduler: StepScheduler[Job] = StepScheduler(
            step_tokens, lambda job: self._canvases[job].tokens, lambda job: job.share
        )
        self._decoder = ThreadPoolExecutor(1, thread_name_prefix="decode")
        self._decode_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stepper.start(self._run)

    @property
    def worked_at(self) -> float:
        return max(self._stepper.worked_at, self._decoding.worked_at)

    def check(self) -> None:
        self._stepper.check()
        self._decoding.check()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            while not self._canvases or not self._inbox.empty():
                self._start(self._inbox.get())
            for job in [job for job in self._canvases if job.is_cancelled or job.error]:
                self._retire(job)
            if jobs := self._scheduler.next_pass():
                self._step(jobs)

    def _start(self, job: Job) -> None:
        try:
            with self._stepper.stepping():
                canvas = job.start()
            canvas.forecaster = Forecaster(skipped_steps(canvas.guided, job.stride))
            self._canvases[job] = canvas
            self._scheduler.jobs.append(job)
        except Exception as error:
            self._after_device(job.on_end, explained(error))

    def _step(self, jobs: list[Job]) -> None:
        """Takes a step of these jobs, and hands the previews and finished latents to the decoding thread."""
        for job, outcome in zip(jobs, self._stepper.run_pass(jobs, self._advance), strict=True):
            if isinstance(outcome, Exception):
                job.error = outcome
                continue
            canvas, preview = outcome
            self._canvases[job] = canvas
            if preview is not None:
                self._after_device(self._decode, job, preview, canvas.step, True)
            if canvas.step == canvas.steps:
                self._after_device(self._decode, job, canvas.latent, canvas.step, False)
                self._retire(job)

    def _advance(self, jobs: list[Job]) -> list[tuple[Canvas, Tensor | None]]:
        """Each job's next canvas, and its preview if one is due. It steps copies, so a failed pass changes nothing."""
        canvases = [copy.copy(self._canvases[job]) for job in jobs]
        self.counters.update(passes=1, steps=len(jobs), branches=sum(canvas.branches for canvas in canvases))
        self._painter.step(canvases)
        return [(canvas, self._preview_if_due(job, canvas)) for job, canvas in zip(jobs, canvases, strict=True)]

    def _preview_if_due(self, job: Job, canvas: Canvas) -> Tensor | None:
        just_done = range(self._canvases[job].step + 1, canvas.step + 1)
        return canvas.preview() if preview_steps(canvas.steps, job.previews).intersection(just_done) else None

    def _retire(self, job: Job) -> None:
        del self._canvases[job]
        self._scheduler.jobs.remove(job)
        self._after_device(lambda: job.on_end(job.error))

    def _after_device(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls `function` in the decoding thread, once the device has done all the steps asked of it so far."""
        if self._decode_stream:
            self._decoder.submit(torch.cuda.current_stream(self._device).record_event().synchronize)
        self._decoder.submit(function, *arguments)

    @torch.inference_mode()
    def _decode(self, job: Job, latent: Tensor, step: int, is_preview: bool) -> None:
        if job.is_cancelled or job.error:
            return
        try:
            began = time.monotonic()
            if self._decode_stream:
                torch.cuda.set_stream(self._decode_stream)
            with self._decoding.stepping():
                pixels = self._painter.decode(latent)
            if not (latent.isfinite().all() and pixels.isfinite().all()):
                raise not_finite("image")
            if not is_preview:
                self.counters["images"] += 1
            job.on_pixels(pixels.to(torch.uint8).contiguous().cpu().numpy(), is_preview, step, time.monotonic() - began)
        except Exception as error:
            job.error = explained(error)
