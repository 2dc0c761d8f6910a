"""`quality` low and medium."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cases import assert_same_image, pixel_errors

FIELDS = {"bagel": {"num_inference_steps": 51}, "mammoth": {"num_inference_steps": 50, "temperature": 0}}
# Untrained, MammothModa2's DiT has a velocity that jumps from step to step, which no forecast can follow.
SHARE_OF_GUIDANCE = {"bagel": 0.5, "mammoth": 1}


def draw(server, model, quality, **fields):
    fields = FIELDS[model] | {"seed": 3} | fields
    return server.client.images.generate(model=model, prompt="a fox", size="32x32", quality=quality, extra_body=fields)


@pytest.mark.parametrize("model", FIELDS)
def test_a_draft_takes_fewer_passes_and_is_near_the_exact_image(server, model):
    images, passes = {}, {}
    for quality in ("low", "medium", "hd"):
        with server.counting(model) as done:
            reply = draw(server, model, quality)
        images[reply.quality], passes[reply.quality] = reply.data[0].b64_json, done["steps"]
    assert passes == {"low": 11, "medium": 18, "high": 50}
    unguided = draw(server, model, "low", guidance_scale=1).data[0].b64_json
    low, medium, far = (pixel_errors(one, images["high"]).mean() for one in (images["low"], images["medium"], unguided))
    assert 0 < medium < low < far * SHARE_OF_GUIDANCE[model]


@pytest.mark.parametrize("model", FIELDS)
def test_drafts_and_exact_images_in_one_batch_are_what_they_are_alone(server, model):
    qualities = ["low", "auto", "medium", "low"]
    with server.counting(model) as done, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda quality: draw(server, model, quality, n=2), qualities))
    assert done["passes"] < done["steps"] / 2
    for quality, reply in zip(qualities, together, strict=True):
        assert_same_image(reply.data[1].b64_json, draw(server, model, quality, seed=4).data[0].b64_json)


def test_a_draft_has_all_its_previews(server):
    events = server.client.images.generate(prompt="a", size="32x32", quality="low", stream=True, partial_images=3)
    assert [event.quality for event in events] == ["low"] * 4
