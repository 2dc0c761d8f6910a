"""BAGEL with all its 28 layers, in int8, on a CPU. `make test-full-size` runs it, and prints its figures.

The weights are zeros, which cost no disk and take as long to multiply as any others. Pictures have a side of 512
pixels, or of `FULL_SIZE_SIDE`.
"""

import os
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.cases import data_url, noise_png, open_image
from tests.support.chat import ask
from tests.support.servers import Server, start

pytestmark = pytest.mark.full_size

SIDE = int(os.environ.get("FULL_SIZE_SIDE", 512))
MOST_BYTES = 22e9
PATIENCE = 3600  # seconds; two cores take longer over an edit of 1024 pixels than a server waits by default
ONE_STEP = {"num_inference_steps": 2, "seed": 1}


def proportional_set_size(root):
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextmanager
def watching_memory(root):
    """Yields a list that gains a reading each second."""
    readings, ended = [], threading.Event()

    def watch():
        while not ended.wait(1):
            readings.append(proportional_set_size(root))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield readings
    finally:
        ended.set()
        watcher.join()


def draw(server, route, **fields):
    answer = server.http.post(f"/v1/images/{route}", json=ONE_STEP | fields, timeout=PATIENCE).raise_for_status().json()
    assert open_image(answer["data"][0]["b64_json"]).size == (SIDE, SIDE)
    print(f"{route}: {answer['timings']}")


def test_the_published_bagel_chats_draws_and_edits_within_22_gb(published):
    flags, began = ("--quantization", "int8", "--device", "cpu"), time.monotonic()
    with (
        start(f"bagel={published['bagel'].folder}", *flags, BATON_LIMITS__SILENCE_SECONDS=str(PATIENCE)) as process,
        watching_memory(psutil.Process(process.process.pid)) as readings,
    ):
        server = Server(process)
        print(f"\n{''.join(process.lines[:2])}ready after {time.monotonic() - began:.0f} s")
        print(f"memory at rest: {readings[-1] / 1e9:.1f} GB, and at most {max(readings) / 1e9:.1f} before")

        began = time.monotonic()
        assert ask(server, "bagel", "Hello.", max_tokens=16, ignore_eos=True).usage.completion_tokens == 16
        print(f"chat: {16 / (time.monotonic() - began):.2f} tokens/s")
        draw(server, "generations", prompt="a red fox in the snow", size=f"{SIDE}x{SIDE}")
        draw(server, "edits", prompt="Make it night.", images=[data_url(noise_png(1, SIDE, SIDE))])

        done = server.counters("bagel")
        assert (done["steps"], done["branches"], done["exports"]) == (2, 2 + 3, 2)
        assert set(server.metric("baton_restarts_total")) == {0}
    print(f"memory at its peak: {max(readings) / 1e9:.1f} GB")
    assert 14e9 < max(readings) < MOST_BYTES
