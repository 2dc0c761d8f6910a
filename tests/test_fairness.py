"""The policies by which lanes take turns."""

import asyncio
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.fairness import MOST_OVERTAKES, FairPool, Share, size_class, weights_of
from baton.kv_transfer.pages import PageTable
from baton.models.ar.turns import FREE_ROWS, LEAST_CHUNK, PrefillPace, Turns, Unit
from baton.server.pipelines.queues import Queue
from baton.stages.diffusion.scheduler import Admission, StepScheduler, Ticket

HEAVY, LIGHT, TRIPLE = Share("heavy"), Share("light"), Share("triple", 3)


def test_a_client_gains_nothing_by_having_more_lanes():
    lanes = [HEAVY.in_lane("chat"), HEAVY.in_lane("draw"), HEAVY.in_lane("draw"), LIGHT]
    assert list(weights_of(lanes).values()) == [0.5, 0.5, 1]


@given(st.integers(1, 10**9))
def test_work_of_eight_times_the_size_has_another_lane(work):
    assert size_class(work) != size_class(8 * work)


def test_a_pool_serves_a_newcomer_next_and_survives_cancellations():
    async def scene():
        pool, order = FairPool(1, "test"), []

        def run(share):
            return asyncio.create_task(pool.run(share, lambda: (time.sleep(0.01), order.append(share))))

        tasks = [*(run(HEAVY) for _ in range(6)), run(LIGHT)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        tasks[2].cancel()
        await asyncio.wait(tasks)
        return order

    assert asyncio.run(scene()) == [HEAVY, LIGHT, HEAVY, HEAVY, HEAVY, HEAVY]


def test_a_full_queue_comes_to_be_shared_by_weight_and_stays_bounded():
    queue, held = Queue(), []

    def fill(*clients):
        for client in clients:
            while queue.has_room(client, 100, overshoot=2):
                held.append((client, queue.holding(client, 1)))
                held[-1][1].__enter__()

    fill(HEAVY)
    assert queue.total == 100
    for _ in range(300):
        fill(HEAVY, TRIPLE)
        held.pop(0)[1].__exit__(None, None, None)
    fill(HEAVY, TRIPLE)
    assert Counter(client for client, _ in held) == {HEAVY: 25, TRIPLE: 75}
    fill(*(Share(str(address)) for address in range(1000)))
    assert queue.total == 200


def steps_by_lane(jobs, passes):
    scheduler = StepScheduler(1000, lambda job: jobs[job][1], lambda job: jobs[job][0])
    scheduler.jobs += range(len(jobs))
    return Counter(jobs[job][0] for _ in range(passes) for job in scheduler.next_pass())


def test_lanes_get_steps_by_their_weights():
    steps = steps_by_lane([(HEAVY, 400)] * 10 + [(TRIPLE, 400)] * 10, 200)
    assert steps[TRIPLE] / steps[HEAVY] == pytest.approx(3, rel=0.05)


def test_a_tiny_job_is_in_every_pass_and_large_ones_still_advance():
    steps = steps_by_lane([(HEAVY, 900)] * 30 + [(LIGHT, 2)], 100)
    assert (steps[LIGHT], 25 <= steps[HEAVY] <= 30) == (100, True)


def test_jobs_of_many_clients_share_a_pass():
    assert steps_by_lane([(Share(str(client)), 300) for client in range(3)], 10).total() == 30


def entered(admission, share, pages):
    admission.enter(ticket := Ticket(1, pages, lambda: None, share))
    return ticket


@pytest.mark.parametrize("pages", [1, 5], ids=["jobs", "pages"])
def test_an_idle_lane_is_let_in_though_another_has_all_that_it_may(pages):
    admission = Admission(PageTable(16), max_jobs=4)
    assert not [entered(admission, HEAVY, pages) for _ in range(9)][-1].pages
    assert entered(admission, LIGHT, 2).pages


def test_a_request_that_needs_the_whole_pool_is_not_passed_for_ever():
    admission = Admission(PageTable(16), max_jobs=4)
    running, large = entered(admission, Share("0"), 1), entered(admission, HEAVY, 16)
    for client in range(1, MOST_OVERTAKES + 2):
        following = entered(admission, Share(str(client)), 1)
        admission.leave(running)
        admission.free(running)
        running = following
    assert large.pages


def units(share, running=0, waiting=0, tokens=10):
    lists = [{"running": ["a"]}] * running + [{"waiting": ["a"]}] * waiting
    return [Unit(share, arrival, last_step=arrival, tokens=tokens, **one) for arrival, one in enumerate(lists)]


@pytest.mark.parametrize("lacks_sequences", [True, False])
def test_a_sequence_gives_way_only_while_its_lane_has_more_than_the_newcomers(lacks_sequences):
    for heavy, light, gives_way in [(8, 0, True), (5, 3, True), (4, 3, False), (1, 0, False)]:
        flood, [*others, newcomer] = units(HEAVY, heavy, 5), units(LIGHT, light, 1)
        flood[heavy].lacked_room = newcomer.lacked_room = True
        admission = Turns([*flood, *others, newcomer]).admission(lacks_sequences, step=0)
        assert (admission.first, admission.set_aside) == (newcomer, flood[heavy - 1] if gives_way else None)


@pytest.mark.parametrize(("overtakes", "is_passed"), [(0, True), (MOST_OVERTAKES, False)])
def test_a_prompt_without_room_lets_other_lanes_pass_for_a_while(overtakes, is_passed):
    large = Unit(HEAVY.in_lane("large"), -1, 0, 12_000, lacked_room=True, overtakes=overtakes, waiting=["a"])
    [small] = units(LIGHT, waiting=1)
    admission = Turns([*units(HEAVY, 10, tokens=1000), large, small]).admission(lacks_sequences=False, step=0)
    assert (admission.first, admission.passed) == ((small, [large]) if is_passed else (large, []))


def test_a_flood_rests_beside_a_light_lane_but_not_alone_or_beside_its_like():
    flood = units(HEAVY, 30)
    assert Turns([*flood, *units(LIGHT, 1)]).to_rest() == flood[FREE_ROWS:]
    assert Turns(flood).to_rest() == Turns([*flood, *units(LIGHT, 30)]).to_rest() == []


def test_half_a_pair_is_completed_first_and_preempted_first():
    half = Unit(HEAVY, 0, 0, running=["a"], waiting=["b"])
    turns = Turns([half, *units(HEAVY, 3), *units(LIGHT, 1, 1)])
    assert turns.admission(False, 0).first is turns.running_order()[-1] is half


def test_a_prefill_follows_the_device_to_steps_of_a_second():
    pace = PrefillPace()
    for rate in (5000, 70, 900, 1):
        for _ in range(2):
            pace.record(pace.tokens, pace.tokens / rate)
        assert pace.tokens == pytest.approx(max(rate, LEAST_CHUNK), abs=1)
