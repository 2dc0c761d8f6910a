"""The thread in which a second stage computes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from baton.errors import ApiError, Interrupted
from baton.kernels.cores import Cores
from baton.stages.runtime.freezing import LATE_SECONDS, Children, FreezeDetector, Reading

Job = TypeVar("Job")
Result = TypeVar("Result")


class Worker:
    def __init__(self, name: str, device: torch.device, patience: float, shares_cores: bool = True) -> None:
        """`shares_cores` must be off for compiled code, which is good for one number of threads only."""
        self._name, self._detector, self._children = name, FreezeDetector(patience), Children()
        self._cores = Cores(torch.get_num_threads()) if device.type == "cpu" and shares_cores else None
        self._thread: threading.Thread | None = None
        self._step: tuple[float, int] | None = None  # when it began, and its thread's clock
        self._steps, self._is_broken = 0, False

    def start(self, loop: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=loop, name=self._name, daemon=True)
        self._thread.start()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Marks the block as one step, which gets its share of the cores and is watched for freezing."""
        self._step = time.monotonic(), time.pthread_getcpuclockid(threading.get_ident())
        try:
            with self._cores.working() if self._cores else nullcontext():
                yield
        except torch.AcceleratorError as error:  # after which the device refuses everything
            self._is_broken = True
            raise Interrupted("A device failed. Try again.") from error
        finally:
            self._step, self._steps = None, self._steps + 1

    def run_pass(self, jobs: list[Job], compute: Callable[[list[Job]], list[Result]]) -> list[Result | Exception]:
        """Computes a result for each job in one step. If that fails, each tries alone, so only one at fault fails."""
        try:
            with self.stepping():
                return [*compute(jobs)]
        except Exception as error:
            if len(jobs) == 1:
                return [explained(error)]
        # Outside the handler, whose traceback keeps the failed pass's tensors.
        return [outcome for job in jobs for outcome in self.run_pass([job], compute)]

    @property
    def worked_at(self) -> float:
        return self._detector.worked_at

    def check(self) -> None:
        """Raises if the replica should be replaced."""
        if self._is_broken or (self._thread and not self._thread.is_alive()):
            raise Interrupted(f"A replica's {self._name} thread has failed. Try again.")
        now, step, used = time.monotonic(), self._step, 0.0
        if step:
            began, clock = step
            used = time.clock_gettime(clock) + self._children.cpu_seconds(is_late=now > began + LATE_SECONDS)
        self._detector.check(Reading(now, self._steps, has_work=bool(step), is_stopped=False, cpu_seconds=used))


def explained(error: Exception) -> Exception:
    """The error to pass on. A lack of memory becomes one for the client, without the traceback that holds tensors."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return ApiError("This request needs more memory than the server has. Ask for less.", code="out_of_memory")
    return error
