"""What leaves the acoustic stage is 16-bit sound."""

import numpy as np

from baton.errors import not_finite


def to_16_bits(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise not_finite("sound")
    return np.floor(samples * 32768).clip(-32768, 32767).astype(np.int16)
