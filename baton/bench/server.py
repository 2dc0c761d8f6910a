"""A server and its client, for a benchmark."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from baton.launch.process import ServerProcess
from baton.placement.machine import Machine


@contextmanager
def serving(source: str, *flags: str, shares_gpu: bool = False) -> Iterator[httpx.Client]:
    """Serves one model, and yields a client of it. With `shares_gpu`, the engine leaves room for a baseline."""
    engine = {"gpu_memory_utilization": 0.3} if shares_gpu and Machine.here().gpus else {}
    models = json.dumps([{"source": source, "stages": {"ar": {"engine": engine}}}])
    with ServerProcess(*flags, env=os.environ | {"BATON_MODELS": models}) as server, client_of(server.url) as client:
        yield client


def client_of(url: str, key: str | None = None) -> httpx.Client:
    """A client with no limit on its connections, which ignores the environment's proxies."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.Client(base_url=url, headers=headers, timeout=3600, limits=limits, trust_env=False)
