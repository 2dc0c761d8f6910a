"""What a server does about the loss of Ray, of memory and of its temporary folder."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.recovery.troubles import FAULTS, fragile_checkpoint, with_small_disk
from tests.support.gateways import SPEAK
from tests.support.servers import Server, descendant, is_gone, start

pytestmark = pytest.mark.slow

BALLAST_BYTES = 3 << 30


def speak(server, words):
    return server.http.post(SPEAK, json={"input": "a " * words, "response_format": "wav"})


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_without_ray_it_answers_what_it_has_and_exits_with_one_sentence(name, tmp_path):
    with (
        start(fragile_checkpoint(tmp_path / "model"), PYTHONPATH=str(FAULTS)) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        server = Server(process)
        processes, answer = (
            psutil.Process(process.process.pid).children(recursive=True),
            pool.submit(speak, server, 450),
        )
        server.wait_until(lambda: server.replicas()[0]["running"])
        descendant(server, name).kill()
        assert process.wait(30) == 1
    assert (answer.result().status_code, answer.result().json()["error"]["type"]) == (503, "server_error")
    assert process.lines[-1] == f"Error: Ray's {name} has stopped, so no model can answer\n"
    assert all(map(is_gone, processes))


def test_the_requests_of_a_replica_that_ray_kills_for_memory_run_again(tmp_path):
    memory = psutil.virtual_memory()
    threshold = str((memory.total - memory.available + BALLAST_BYTES) / memory.total)
    checkpoint = fragile_checkpoint(tmp_path / "model")
    with start(checkpoint, PYTHONPATH=str(FAULTS), RAY_memory_usage_threshold=threshold) as process:
        server, ballast = Server(process), []
        [replica] = server.processes(None, None)

        def keep_speaking():
            statuses = set()
            while not has_ended.is_set():
                statuses.add(speak(server, 20).status_code)
            return statuses

        has_ended = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_speaking) for _ in range(4)]
            while not is_gone(replica) and len(ballast) << 26 < 3 * BALLAST_BYTES:
                ballast.append(b"1" * (1 << 26))
                time.sleep(0.05)
            ballast.clear()
            has_ended.set()
        assert is_gone(replica)
        assert [client.result() for client in clients] == [{200}] * 4
        assert sum(server.metric("baton_retries_total")) > 0


def test_a_start_names_the_temporary_folder_that_is_full(tmp_path):
    wrapper = with_small_disk("1m") or pytest.skip("needs the right to mount a file system")
    with start(tmp_path, wrapper=wrapper) as process:
        assert process.wait() == 1
    assert process.lines[-1].startswith("Error: The temporary folder /mnt is full")
