"""Which frames of a video the authors show their model."""

import math

import numpy as np

MOST_FRAMES = 128


def sample_times(seconds: float) -> list[float]:
    """The times of the frames to show, in seconds: one frame a second.

    A video too long for that gets MOST_FRAMES evenly spread tenths of a second, with the first and the last.
    """
    if seconds <= MOST_FRAMES:
        return list(range(math.ceil(seconds)))
    tenths = np.linspace(0, int(seconds / 0.1) - 1, MOST_FRAMES, dtype=int)
    return [int(tenth) / 10 for tenth in tenths]
