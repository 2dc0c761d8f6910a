"""With one replica of a stage, requests wait for its replacement. Here the engine has two workers."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.cases import cases_of, check_together
from tests.support.servers import BAGEL, engine_of, is_gone, running, write_config

pytestmark = pytest.mark.slow

CASES = cases_of("bagel")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    stages = {"ar": {"engine": {"tensor_parallel_size": 2, "block_size": 32}}}
    config = write_config(tmp_path_factory.mktemp("single"), name="bagel", source=str(BAGEL), stages=stages)
    with running("--config", config) as server:
        yield server


def test_a_cache_that_is_sharded_by_head_arrives_whole(single):
    check_together(CASES, single.client, "bagel")
    single.wait_until(single.is_idle)


def test_while_the_only_replica_is_frozen_health_says_so_and_requests_wait_for_the_next(single):
    [actor], [frozen] = single.processes("bagel", "ar"), single.processes("bagel", "diffusion")
    engine = engine_of(actor)
    frozen.suspend()
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(check_together, CASES, single.client, "bagel")
        single.wait_until(lambda: single.http.get("/health").status_code == 503, seconds=15)
        assert single.http.get("/health/live").status_code == 200
        answers.result()
    assert (is_gone(frozen), is_gone(engine)) == (True, False)
    single.wait_until(single.is_idle)
    assert single.http.get("/health").status_code == 200
    assert single.metric("baton_restarts_total") == [0, 1]


def test_sigterm_lets_a_running_request_finish_and_takes_no_more(single):
    [engine] = map(engine_of, single.processes("bagel", "ar"))
    engine.suspend()  # so that the request outlasts the five seconds that Ctrl-C gives
    with single.client.images.generate(prompt="a", size="16x16", stream=True) as events:
        single.process.process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            single.process.wait(6)
        engine.resume()
        with pytest.raises(httpx.TransportError):
            single.http.get("/health/live")
        assert [event.type for event in events] == ["image_generation.completed"]
    assert single.process.wait(60) == 0
