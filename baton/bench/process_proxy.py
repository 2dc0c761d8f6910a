"""An object in a process of its own, for a part of a benchmark that needs a replica's environment."""

import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pkgutil import resolve_name
from typing import Any, Self

from baton.cluster.start import LOOPBACK_ONLY
from baton.processes import die_with_parent
from baton.stages.runtime.environment import QUIET

_instance: list[Any] = []  # in the child process: the one object that it has built


class ProcessProxy:
    """Builds an object in a child process. Calling this with a method's name calls that method there."""

    def __init__(self, environment: Mapping[str, str], builder: str, *arguments: Any) -> None:
        """Starts the process. `builder` is a "module:name", which is imported only once the environment is set."""
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, initializer=_set_up_process, initargs=(environment,))
        self._built = self._pool.submit(_build, builder, arguments)

    def __enter__(self) -> Self:
        self._built.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.submit(os._exit, 0)  # an engine's threads would hold up an ordinary exit
        self._pool.shutdown()

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()


def _set_up_process(environment: Mapping[str, str]) -> None:
    die_with_parent()
    os.dup2(2, 1)  # the report alone goes to the standard output
    os.environ.update({**QUIET, **LOOPBACK_ONLY, "VLLM_LOGGING_LEVEL": "ERROR", **environment})


def _build(builder: str, arguments: tuple[Any, ...]) -> None:
    _instance.append(resolve_name(builder)(*arguments))


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_instance[0], method)(*arguments)
