"""Baton: an inference server for models that answer in stages."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.launch.process import ServerProcess


@contextmanager
def serve(*models: str | os.PathLike[str], api_key: str | None = None, **settings: object) -> Iterator["ServerProcess"]:
    """Serves models on a free port for the length of the block, which begins once they are ready.

    `settings` are the flags of `baton serve`, such as dtype="float32". Give a client the server's `base_url`.
    """
    from baton.launch.process import ServerProcess, as_flags  # every process of a server imports this package

    logger = logging.getLogger(__name__)
    environment = os.environ | ({"BATON_API_KEY": api_key} if api_key else {})  # others could read a flag
    arguments = *as_flags({"host": "127.0.0.1", **settings}), "--", *(os.fspath(model) for model in models)
    with ServerProcess(*arguments, env=environment, on_line=lambda line: logger.info(line.rstrip())) as server:
        server.wait_until_ready(seconds=None)  # a download may take hours
        yield server
