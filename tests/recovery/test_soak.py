"""The long tests, which `make soak` runs."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.recovery.storm import Storm, memory
from tests.support.cases import case_of, cases_of, check_together
from tests.support.servers import BAGEL, MAMMOTH, MINICPM, VOXTRAL, is_gone, leaving, pause, running

pytestmark = pytest.mark.soak

MODELS = {"bagel": BAGEL, "mammoth": MAMMOTH, "voxtral": VOXTRAL, "minicpm": MINICPM}


def test_a_thousand_requests_under_twenty_blows():
    families = {name: source.parent.name for name, source in MODELS.items()}
    stages = (f"--replicas={stage}=2" for stage in ("ar", "diffusion", "acoustic"))
    with running(*(f"{name}={source}" for name, source in MODELS.items()), *stages) as server:
        for model, family in families.items():
            check_together([case for case in cases_of(family) if str(case) != "clone"], server.client, model)
        before, began = memory(server), time.monotonic()
        storm = Storm(server, families).run(requests=1000, blows=20, controller_kills=4)
        after = memory(server)
    print(f"\n{time.monotonic() - began:.0f} s: {dict(storm.outcomes)}\nseconds until gone: {storm.noticed}")
    print(f"MB before: {before.total()}, {dict(before)}\nMB after: {after.total()}, {dict(after)}")
    assert after.total() < 1.1 * before.total()


class TestWithOneReplica:
    @pytest.fixture(scope="class")
    @classmethod
    def single(cls):
        with running(f"bagel={BAGEL}", f"voxtral={VOXTRAL}") as server:
            yield server

    def test_a_thousand_aborts_leave_nothing_behind(self, single):
        def leave(seed):
            image = "/v1/images/generations", {"prompt": f"{seed} foxes", "stream": seed % 4 == 0}
            speech = "/v1/audio/speech", {"input": f"{seed} ferries leave at nine.", "voice": "alloy"}
            with leaving(single, *(speech if seed % 2 else image)):
                time.sleep(random.Random(seed).uniform(0, 0.4))

        def abort(seeds):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(leave, seeds))
            single.wait_until(single.is_idle)
            return memory(single), set(Path("/dev/shm").iterdir())

        (before, files), (after, later_files) = abort(range(400)), abort(range(400, 1400))
        print(f"\nMB gained: {dict(after - before)}")
        assert max((after - before).values(), default=0) < 50  # a leak of 50 kB a request would reach it
        assert later_files <= files
        longest = {"prompt": "7" * 32000, "size": "16x16", "num_inference_steps": 2}
        assert single.http.post("/v1/images/generations", json=longest).status_code == 200

    def test_all_goes_on_after_a_pause_of_ninety_seconds(self, single):
        before, cases = [row["pid"] for row in single.replicas()], cases_of("bagel")
        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(check_together, cases, single.client, "bagel")
            single.wait_until(lambda: any(row["running"] for row in single.replicas()))
            pause(single, 90)
            answers.result()
        time.sleep(15)
        assert [row["pid"] for row in single.replicas()] == before

    def test_the_consumer_keeps_its_process_over_ten_producers(self, single):
        [consumer] = single.processes("bagel", "diffusion")
        for _ in range(10):
            [producer] = single.processes("bagel", "ar")
            producer.kill()
            case_of("bagel", "edit").check(single.client, "bagel")
        assert not is_gone(consumer)
        single.wait_until(single.is_idle)
