"""What a server costs beside its work: the time to start, and the time and memory of a long queue."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from time import perf_counter

import httpx
import psutil

from baton.bench.load import Load, run_load
from baton.bench.models import choose_model
from baton.bench.rows import ROUNDS, Row, compare, seconds, summarise
from baton.bench.server import client_of
from baton.launch.process import ServerProcess
from baton.stages.runtime.environment import ON_CPU, QUIET

SHORT_QUEUE, LONG_QUEUE = 10, 100
DRAWING = {"num_inference_steps": 8, "stream": False}


def measure_start(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    source, _ = choose_model(models, names[0], lambda family: family.painter is not None)

    def ours() -> float:
        began = perf_counter()
        with ServerProcess(source) as server:
            server.wait_until_ready()
            return perf_counter() - began

    def importing() -> float:
        command = [sys.executable, "-c", "import vllm.v1.engine.async_llm"]
        return seconds(
            lambda: subprocess.run(command, env=os.environ | QUIET | ON_CPU, capture_output=True, check=True)
        )

    yield compare(names[0], "s", ours, importing)


def measure_queue(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    source, _ = choose_model(models, names[0], lambda family: family.painter is not None)
    with ServerProcess(source) as server, client_of(server.url) as client:
        root = psutil.Process(server.process.pid)
        processes = [root, *root.children(recursive=True)]
        _burst(client, processes, SHORT_QUEUE)  # to warm up
        # The short queues all go first, since freed memory is not given back.
        shorts = [_burst(client, processes, SHORT_QUEUE) for _ in range(ROUNDS)]
        longs = [_burst(client, processes, LONG_QUEUE) for _ in range(ROUNDS)]
    rounds = list(zip(longs, shorts, strict=True))
    for index, (name, unit) in enumerate((("queue-time", "ms"), ("queue-memory", "MB"))):
        if name in names:
            yield summarise(name, unit, [(long[index], short[index]) for long, short in rounds])


def _burst(client: httpx.Client, processes: Sequence[psutil.Process], requests: int) -> tuple[float, float]:
    """Sends all requests at once. Returns the milliseconds for each, and the server's peak of resident megabytes."""
    sizes: list[int] = []
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.1 if sizes else 0):  # the first sample is taken at once
            sizes.append(sum(process.memory_info().rss for process in processes))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        rate = run_load(client, Load("draw", requests, requests, DRAWING)).requests_per_second
    finally:
        ended.set()
        watcher.join()
    return 1e3 / rate, max(sizes) / 1e6
