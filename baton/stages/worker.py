"""The thread in which a second stage computes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from baton.errors import ApiError, Interrupted
from baton.stages.cores import Cores


class Worker:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._cores = Cores(torch.get_num_threads() if device.type == "cpu" else 1)
        self._thread: threading.Thread | None = None
        self._began: float | None = None
        self._is_broken = False

    def start(self, loop: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=loop, name=self._name, daemon=True)
        self._thread.start()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._began = time.monotonic()
        try:
            with self._cores.working():
                yield
        except torch.AcceleratorError as error:  # after which the device refuses everything
            self._is_broken = True
            raise Interrupted("A device failed. Try again.") from error
        finally:
            self._began = None

    def check(self, patience: float) -> None:
        """Raises if the replica should be replaced."""
        if self._is_broken or (self._thread and not self._thread.is_alive()):
            raise Interrupted(f"A replica's {self._name} thread has failed. Try again.")
        if (began := self._began) and time.monotonic() > began + patience:
            raise Interrupted(f"A replica's {self._name} thread has hung for {patience:g} seconds. Try again.")


def explained(error: Exception) -> Exception:
    """A want of memory is told to the client, and lets go of the step's tensors with its traceback."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return ApiError("This request needs more memory than the server has. Ask for less.", code="out_of_memory")
    return error
