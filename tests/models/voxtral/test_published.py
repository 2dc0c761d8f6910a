"""Voxtral TTS at its published sizes, on the meta device."""

import pytest
import torch

from baton.errors import StartError
from baton.kernels.graphs import batch_sizes
from baton.models.voxtral.family import voice_file
from baton.models.voxtral.vocoder import VoxtralVocoder
from tests.models.voxtral.published import acoustic_shapes, ar_shapes
from tests.support.meta import Watch, assert_asks_for, engine_model


@pytest.fixture(scope="module")
def checkpoint(published):
    return published["voxtral"]


@pytest.fixture(scope="module")
def model(checkpoint):
    with engine_model(checkpoint) as built:
        return built


def test_the_ar_stage_asks_for_exactly_its_own_tensors(checkpoint, model):
    assert len(checkpoint.shapes) == 386
    assert_asks_for(model, ar_shapes())
    model.weight_table().verify(checkpoint.shapes)


def test_the_acoustic_stage_asks_for_exactly_its_own_tensors(checkpoint):
    with torch.device("meta"):
        vocoder = VoxtralVocoder.build(checkpoint)
    assert_asks_for(vocoder, acoustic_shapes())
    vocoder.weight_table().verify(checkpoint.shapes)


def test_the_solver_is_one_graph_that_never_needs_the_host(model):
    """A meta tensor has no values, so any wait for the device, or shape that depends on data, would raise."""
    inputs = [torch.empty(5, width, device="meta") for width in (3072, 36, 1)]
    with Watch() as watch:
        assert model.solver(*inputs).shape == (5, 37)
    assert watch.devices == {"meta"}
    assert watch.rows(2 * 9216) == {2 * 5 * 3, 2 * 5}  # both branches of all requests; at the end, one token of each
    assert torch.compile(model.solver, backend="eager", fullgraph=True)(*inputs).shape == (5, 37)


def test_every_batch_has_a_graph():
    assert (batch_sizes(1), batch_sizes(6), batch_sizes(48)) == ([1], [1, 2, 4, 6], [1, 2, 4, 8, 16, 32, 48])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_voice_file_cannot_run_code_or_lie_outside_its_folder(checkpoint, model):
    (checkpoint.folder / "voice_embedding").mkdir()
    torch.save(Trap(checkpoint.folder / "sprung"), checkpoint.folder / voice_file("ar_male"))
    with pytest.raises(StartError, match=r"ar_male\.pt"):
        model._load_voice("ar_male", 17)
    assert not checkpoint.has("sprung")
    with pytest.raises(StartError, match="plain name"):
        voice_file("../other")
