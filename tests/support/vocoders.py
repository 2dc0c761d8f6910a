"""What holds for every vocoder."""

import pytest
import torch

from baton.models.vocoder import Stream

CUTS = pytest.mark.parametrize("cuts", [[1] * 30, [1, 2, 4, 8, 15], [29, 1]], ids=["frames", "doubling", "uneven"])


def assert_chunks_equal_a_whole_decode(vocoder, codes, others, cuts):
    """Decodes 30 frames in chunks, each in a batch with a new stream of other codes."""
    [whole], [other_whole] = vocoder.decode([Stream()], [codes]), vocoder.decode([Stream()], [others[:5]])
    stream, parts = Stream(), []
    for chunk in codes.split(cuts):
        fresh, ours = vocoder.decode([Stream(), stream], [others[:5], chunk])
        torch.testing.assert_close(fresh, other_whole, atol=1e-5, rtol=0)
        parts.append(ours)
    torch.testing.assert_close(torch.cat(parts), whole, atol=1e-5, rtol=0)
