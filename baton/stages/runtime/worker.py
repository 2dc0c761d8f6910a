"""The thread in which a second stage computes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from baton.errors import ApiError, Interrupted
from baton.kernels.cores import Cores
from baton.stages.runtime.freezing import LATE_SECONDS, Children, FreezeDetector, Reading


class Worker:
    def __init__(self, name: str, device: torch.device, patience: float, shares_cores: bool = True) -> None:
        """Compiled code is good for one number of threads only, and so cannot share."""
        self._name, self._pulse, self._children = name, FreezeDetector(patience), Children()
        self._cores = Cores(torch.get_num_threads()) if device.type == "cpu" and shares_cores else None
        self._thread: threading.Thread | None = None
        self._step: tuple[float, int] | None = None  # when it began, and its thread's clock
        self._steps, self._is_broken = 0, False

    def start(self, loop: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=loop, name=self._name, daemon=True)
        self._thread.start()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._step = time.monotonic(), time.pthread_getcpuclockid(threading.get_ident())
        try:
            with self._cores.working() if self._cores else nullcontext():
                yield
        except torch.AcceleratorError as error:  # after which the device refuses everything
            self._is_broken = True
            raise Interrupted("A device failed. Try again.") from error
        finally:
            self._step, self._steps = None, self._steps + 1

    @property
    def worked_at(self) -> float:
        return self._pulse.worked_at

    def check(self) -> None:
        """Raises if the replica should be replaced."""
        if self._is_broken or (self._thread and not self._thread.is_alive()):
            raise Interrupted(f"A replica's {self._name} thread has failed. Try again.")
        now, step = time.monotonic(), self._step
        used = (
            time.clock_gettime(step[1]) + self._children.cpu_seconds(is_late=now > step[0] + LATE_SECONDS)
            if step
            else 0
        )
        self._pulse.check(Reading(now, self._steps, step is not None, False, used))


def explained(error: Exception) -> Exception:
    """A want of memory is told to the client, and lets go of the step's tensors with its traceback."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return ApiError("This request needs more memory than the server has. Ask for less.", code="out_of_memory")
    return error
