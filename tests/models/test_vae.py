import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from baton.models.nn.vae import VaeDecoder
from baton.models.nn.vae_strips import decode_in_strips
from baton.models.size import VaeSizes


@pytest.fixture(scope="module")
def vae():
    torch.manual_seed(0)
    return VaeDecoder(VaeSizes(4, (8, 16, 32), blocks=1, groups=4, scale=0.4, shift=0.1)).requires_grad_(False)


def peak_bytes(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()


def test_a_decode_that_runs_out_of_memory_gives_the_same_picture_in_strips(vae, monkeypatch):
    def run_out(latent):
        raise torch.OutOfMemoryError

    latent = torch.randn(4, 37, 9)
    whole = vae(latent)
    monkeypatch.setattr(vae.decoder, "forward", run_out)
    torch.testing.assert_close(vae(latent), whole, atol=0.01, rtol=0)


def test_strips_take_two_thirds_of_the_memory_at_most(vae):
    latent = torch.randn(1, 4, 128, 16)
    assert 1.5 * peak_bytes(lambda: decode_in_strips(vae.decoder, latent)) < peak_bytes(lambda: vae.decoder(latent))


def test_an_image_larger_than_the_tile_is_decoded_in_strips(vae, monkeypatch):
    latent = torch.randn(4, 128, 16)
    whole, peak = vae(latent), peak_bytes(lambda: vae(latent))
    monkeypatch.setattr(vae, "tile", 128)
    torch.testing.assert_close(vae(latent), whole, atol=0.01, rtol=0)
    assert 1.5 * peak_bytes(lambda: vae(latent)) < peak
