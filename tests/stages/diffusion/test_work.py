"""How much the stages do for a request, in what order, and what they give back."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cases import data_url, noise_png
from tests.support.servers import leaving

LONG = {"prompt": "long", "num_inference_steps": 200, "n": 10}
ROW_BYTES = 3 * 2 * 64 * 4  # layers, KV heads, key and value, float32
BLOCK = 16


def drawing(server):
    return server.replicas("bagel", "diffusion")[0]["running"]


def test_an_edit_encodes_prefills_and_sends_its_image_once(server):
    with server.counting("bagel") as done:
        usage = server.client.images.edit(
            prompt="Make it red.", image=noise_png(1, 128, 128), n=3, extra_body={"num_inference_steps": 3}
        ).usage
    image, text = usage.input_tokens_details.image_tokens, usage.input_tokens_details.text_tokens
    assert image == (8 * 8 + 2) + (9 * 9 + 2)
    assert done["encoded_items"] == 2  # once by the VAE and once by the ViT
    assert done["prefilled_tokens"] == done["sent_tokens"] == image + 2 * text  # the text also stands without the image
    assert done["sent_bytes"] == done["sent_tokens"] * ROW_BYTES
    assert (done["exports"], done["branches"]) == (1, 3 * 2 * 3)


def test_a_thought_and_a_negative_prompt_do_not_repeat_the_image(server):
    fields = {"num_inference_steps": 2, "think": True, "max_think_tokens": 20, "negative_prompt": "dull"}
    with server.counting("bagel") as done:
        usage = server.client.images.edit(prompt="Make it blue.", image=noise_png(2, 128, 128), extra_body=fields).usage
    assert done["encoded_items"] == 2
    assert done["sent_tokens"] < usage.input_tokens + 20 + 2 * BLOCK
    assert done["prefilled_tokens"] < usage.input_tokens + 4 * BLOCK


@pytest.mark.parametrize(
    ("fields", "branches"),
    [
        ({}, 2),
        ({"negative_prompt": "blur"}, 2),
        ({"guidance_scale": 1}, 1),
        ({"think": True, "max_think_tokens": 2}, 3),
    ],
)
def test_branches_with_the_same_context_run_once_and_all_share_a_pass(server, fields, branches):
    with server.counting("bagel") as done:
        server.client.images.generate(
            prompt="a", extra_body={"num_inference_steps": 5, "cfg_interval": [0, 1]} | fields
        )
    assert (done["passes"], done["branches"]) == (4, 4 * branches)


def test_a_short_job_sent_after_a_long_one_ends_first(server):
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.http.post, "/v1/images/generations", json=LONG)
        server.wait_until(lambda: drawing(server) == 10)
        server.client.images.generate(prompt="short", size="32x32", extra_body={"num_inference_steps": 3})
        assert not long.done()
        assert len(long.result().json()["data"]) == 10


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_drawing(server, stream):
    body = {"messages": [{"role": "user", "content": "long"}], "modalities": ["image"], "stream": stream} | LONG
    with server.counting("bagel") as done, leaving(server, "/v1/chat/completions", body):
        server.wait_until(lambda: server.replicas("bagel", "diffusion")[0]["held_blocks"] and drawing(server))
    assert done["images"] == 0
    assert done["steps"] < 10 * 199


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "tokens"), [("chat", 4000), ("bagel", 30000)])
def test_a_client_that_leaves_stops_its_text(server, model, tokens, stream):
    body = {"model": model, "messages": [{"role": "user", "content": "go"}], "max_tokens": tokens, "ignore_eos": True}
    with server.counting(model) as done, leaving(server, "/v1/chat/completions", body | {"stream": stream}):
        server.wait_until(lambda: server.replicas(model, "ar")[0]["running"])
    assert 0 < done["generated_tokens"] < tokens


def test_clients_that_leave_at_any_moment_free_their_blocks(server):
    def leave(seed):
        body = {"prompt": "x", "images": [data_url(noise_png(1000 + seed))], "negative_prompt": "y"}
        with leaving(server, "/v1/images/edits", body | {"think": seed % 3 == 0, "max_think_tokens": 4}):
            time.sleep(random.Random(seed).uniform(0, 0.5))

    with server.counting("bagel") as done, ThreadPoolExecutor(4) as pool:
        list(pool.map(leave, range(100)))
    assert done["prefilled_tokens"] > 0
    assert done["failed_exports"] == 0


def test_the_diffusion_stage_learns_where_its_export_went(server):
    """If the router did not tell it, a call that Serve sent twice could write into pages that were freed."""
    with server.counting("bagel") as done:
        server.client.images.generate(prompt="a", extra_body={"num_inference_steps": 2})
    assert done["export_calls"] == done["exports"] == 1
