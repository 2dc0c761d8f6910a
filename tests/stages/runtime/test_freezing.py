import pytest

from baton.errors import Interrupted
from baton.stages.runtime.freezing import FreezeDetector, Reading


def seconds_until_frozen(reading_at):
    detector = FreezeDetector(patience=600)
    for second in range(2000):
        try:
            detector.check(Reading(second, *reading_at(second)))
        except Interrupted:
            return second
    return None


@pytest.mark.parametrize(
    ("reading_at", "seconds"),
    [
        pytest.param(lambda second: (0, False, False, 0), None, id="idle"),
        pytest.param(lambda second: (second // 500, True, False, second), None, id="long steps"),
        pytest.param(lambda second: (second // 500, True, False, second / 50), None, id="starved of its cores"),
        pytest.param(lambda second: (0, False, second % 20 < 5, 0), None, id="stopped for moments"),
        pytest.param(lambda second: (0, False, second > 100, 0), 111, id="stopped while idle"),
        pytest.param(lambda second: (0, True, True, second), 11, id="one worker stopped while another spins"),
        pytest.param(lambda second: (0, second > 100, False, second / 1000), 111, id="deadlocked"),
        pytest.param(lambda second: (0, True, False, second), 601, id="spinning"),
    ],
)
def test_an_engine_is_frozen_when_it_neither_steps_nor_computes(reading_at, seconds):
    assert seconds_until_frozen(reading_at) == seconds
