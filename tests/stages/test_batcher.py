from baton.stages.acoustic.batcher import next_batch


def test_chunks_share_a_pass_unless_padding_would_double_it():
    assert next_batch([1, 16, 2, 4], budget=1024) == [0, 1, 2, 3]
    assert next_batch([1] * 20 + [16], budget=1024) == list(range(20))


def test_a_pass_keeps_to_its_budget_but_always_has_the_oldest_chunk():
    assert next_batch([16] * 9, budget=64) == [0, 1, 2, 3]
    assert next_batch([100, 1], budget=64) == [0]
