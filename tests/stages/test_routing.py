from collections import Counter

from baton.stages.routing import choose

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
