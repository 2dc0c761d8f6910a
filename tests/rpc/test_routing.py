import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.serve.request_router import ReplicaID

from baton.rpc.routing import PrefixRouter, choose

KEYS = [str(number) for number in range(300)]


def test_keys_spread_over_the_replicas_and_only_those_of_a_lost_one_move():
    before = {key: choose(key, dict.fromkeys("abc", 0)) for key in KEYS}
    assert min(Counter(before.values()).values()) > 70
    assert all(choose(key, dict.fromkeys("ab", 0)) == name for key, name in before.items() if name != "c")


def test_one_popular_key_does_not_overwork_its_replica():
    loads = dict.fromkeys("abc", 0)
    for _ in range(90):
        loads[choose("popular", loads)] += 1
    assert max(loads.values()) < 2 * min(loads.values())


@pytest.mark.parametrize(("true_load", "stays"), [(0, True), (9, False)])
def test_a_call_leaves_its_prefix_only_for_a_load_that_is_still_there(true_load, stays):
    replicas = {name: SimpleNamespace(replica_id=ReplicaID(name, None)) for name in "ab"}
    own = replicas[choose("key", {"a": 0, "b": 0})]
    router = PrefixRouter.__new__(PrefixRouter)
    router._replica_queue_len_cache = cache = {own.replica_id: 9}

    async def probe(*_):
        cache[own.replica_id] = true_load

    router._probe_queue_lens = probe
    request = SimpleNamespace(metadata=SimpleNamespace(session_id="key"), routing_context=SimpleNamespace())
    first, _ = asyncio.run(router.choose_replicas(list(replicas.values()), request))
    assert (first == [own]) == stays
