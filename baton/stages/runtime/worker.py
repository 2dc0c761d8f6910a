"""The thread in which a second stage computes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from baton.errors import ApiError, Interrupted
from baton.kernels.cores import Cores
from baton.stages.runtime.freezing import StepWatch

Job = TypeVar("Job")
Result = TypeVar("Result")


class Worker:
    def __init__(self, name: str, device: torch.device, patience: float, shares_cores: bool = True) -> None:
        """`shares_cores` must be off for compiled code, which is good for one number of threads only."""
        self._name, self._watch = name, StepWatch(patience)
        self._cores = Cores(torch.get_num_threads()) if device.type == "cpu" and shares_cores else None
        self._thread: threading.Thread | None = None
        self._is_broken = False

    def start(self, loop: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=loop, name=self._name, daemon=True)
        self._thread.start()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Marks the block as one step, which gets its share of the cores and is watched for freezing."""
        try:
            with self._watch.stepping(), self._cores.working() if self._cores else nullcontext():
                yield
        except torch.AcceleratorError as error:  # after which the device refuses everything
            self._is_broken = True
            raise Interrupted("A device failed. Try again.") from error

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
        return self._watch.worked_at

    def check(self) -> None:
        """Raises if the replica should be replaced."""
        if self._is_broken or (self._thread and not self._thread.is_alive()):
            raise Interrupted(f"A replica's {self._name} thread has failed. Try again.")
        self._watch.check()


def explained(error: Exception) -> Exception:
    """The error to pass on. A lack of memory becomes one for the client, without the traceback that holds tensors."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return ApiError("This request needs more memory than the server has. Ask for less.", code="out_of_memory")
    return error
