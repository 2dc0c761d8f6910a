"""MammothModa2 gives its authors' answers, however the work is cut up."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton.models.checkpoint import Checkpoint
from baton.models.mammoth.tokenizer import read_ranks
from tests.support.cases import assert_same_image, cases_of, check_together, data_url, noise_png, pixel_errors
from tests.support.servers import MAMMOTH, leaving, running, write_config

CASES = cases_of("mammoth_moda2")
# Guidance sharpens the miniature's choices so much that a cooler grid is sometimes the greedy one.
SAMPLED = {"size": "64x64", "num_inference_steps": 3, "seed": 5, "temperature": 2}
LARGE_GRID = {"model": "mammoth", "prompt": "a fox", "size": "16x16", "ar_height": 30, "ar_width": 30}


def draw(server, prompt="a fox", **fields):
    return server.client.images.generate(model="mammoth", prompt=prompt, extra_body=SAMPLED | fields)


def image_of(server, **fields):
    return draw(server, **fields).data[0].b64_json


def chat(server, content, **fields):
    return server.client.chat.completions.create(
        model="mammoth", messages=[{"role": "user", "content": content}], extra_body=fields
    ).choices[0]


def picture(**size):
    return {"type": "image_url", "image_url": {"url": data_url(noise_png(1, **size))}}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_alone(server, case, stream):
    case.check(server.client, "mammoth", stream)


def test_a_sampled_image_is_the_same_alone_and_in_a_mixed_batch(server):
    alone = image_of(server)
    with ThreadPoolExecutor(4) as pool:
        others = pool.submit(check_together, CASES, server.client, "mammoth")
        for image in pool.map(lambda _: image_of(server), range(6)):
            assert_same_image(image, alone)
        others.result()


def test_each_image_has_the_grid_of_its_own_seed(server):
    with server.counting("mammoth") as done:
        first, second = draw(server, n=2).data
    assert_same_image(second.b64_json, image_of(server, seed=6))
    assert pixel_errors(first.b64_json, second.b64_json).mean() > 1
    assert pixel_errors(first.b64_json, image_of(server, temperature=0)).mean() > 1  # the same noise, another grid
    assert (done["exports"], done["generated_tokens"]) == (1, 2 * 2 * 4 * 5 + 3)  # a prefill of a context ends in one


def test_minus_one_is_a_seed_like_any_other(server):
    assert_same_image(image_of(server, seed=-1), image_of(server, seed=-1))


def test_a_salt_keeps_a_chat_out_of_the_prefixes_of_others(server):
    cached = []
    for salt in ("one", "one", "two"):
        with server.counting("mammoth") as done:
            chat(server, "Tell me about foxes. " * 4, max_tokens=1, cache_salt=salt)
        cached.append(done["cached_tokens"] > 0)
    assert cached == [False, True, False]


def test_greedy_images_share_one_grid_and_the_negative_prompt_is_cached(server):
    image_of(server)
    with server.counting("mammoth") as done:
        usage = draw(server, "something new", n=3, temperature=0, ar_cfg_scale=1).usage
    assert done["generated_tokens"] == 4 * 5 + 2
    assert done["prefilled_tokens"] <= usage.input_tokens + 2 * 17  # each context's last block again
    assert done["sent_tokens"] > done["prefilled_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_guided_grid_occupies_no_painter_and_both_its_sequences_end_with_the_client(server, stream):
    with server.counting("mammoth") as done, leaving(server, "/v1/images/generations", LARGE_GRID | {"stream": stream}):
        server.wait_until(lambda: server.replicas("mammoth", "ar")[0]["running"] == 2)
        [painter] = server.replicas("mammoth", "diffusion")
        assert (painter["running"], painter["queued"], painter["held_blocks"]) == (0, 0, 0)
        assert chat(server, "Hi", max_tokens=3).finish_reason == "length"
    assert done["generated_tokens"] < 2 * 30 * 31


def test_a_chat_can_ask_for_an_image(server):
    message = chat(server, "a fox", modalities=["image"], **SAMPLED).message
    assert_same_image(message.images[0]["image_url"]["url"], image_of(server))
    assert message.reasoning is None


def test_previews_approach_the_image(server):
    options = {"model": "mammoth", "prompt": "a fox", "extra_body": SAMPLED | {"num_inference_steps": 12}}
    early, late, final = server.client.images.generate(**options, stream=True, partial_images=2)
    assert pixel_errors(early.b64_json, final.b64_json).mean() > pixel_errors(late.b64_json, final.b64_json).mean() > 0


def test_a_chat_obeys_a_schema(server):
    schema = {"type": "object", "properties": {"ok": {"enum": [1]}}, "required": ["ok"], "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    blank = [id for token, id in read_ranks(Checkpoint(MAMMOTH)).items() if token.isspace()]
    spaces = {"logit_bias": dict.fromkeys(map(str, blank), -100)}  # or random weights pad the object without end
    assert json.loads(chat(server, "Hi", response_format=format, max_tokens=200, **spaces).message.content) == {"ok": 1}


def test_special_tokens_in_a_text_break_nothing(server):
    spelled = "<|image start|><|image_pad|><|visual token 000001|><|endofline|>"
    assert chat(server, [picture(), {"type": "text", "text": spelled}], max_tokens=2).finish_reason
    assert image_of(server, prompt=spelled, negative_prompt="")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda server: server.client.images.edit(model="mammoth", prompt="x", image=noise_png(1)), "cannot edit"),
        (lambda server: chat(server, [picture()], modalities=["image"]), "cannot edit"),
        (lambda server: chat(server, [picture(height=1, width=500)]), "200 times"),
        (lambda server: draw(server, ar_height=64, ar_width=64), "limit is 4,096"),
        (lambda server: draw(server, top_p=0), "top_p"),
        (lambda server: draw(server, cfg_range=[1, 0]), "cfg_range"),
    ],
)
def test_what_it_cannot_do_is_a_400_that_says_why(server, call, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        call(server)


@pytest.mark.slow
class TestWithTwoReplicasAndLittleRoom:
    """Each has a prefill budget of 20 tokens, 5 sequences, and a cache of 22 blocks."""

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, tmp_path_factory):
        engine = {"max_num_batched_tokens": 20, "max_num_seqs": 5, "num_gpu_blocks_override": 23, "max_model_len": 256}
        stages = {"ar": {"replicas": 2, "engine": engine}}
        config = write_config(tmp_path_factory.mktemp("tight"), name="mammoth", source=str(MAMMOTH), stages=stages)
        with running("--config", config) as server:
            yield server

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_a_prompt_that_is_split_gives_the_same(self, tight, case):
        case.check(tight.client, "mammoth")
        case.check(tight.client, "mammoth", stream=True)

    def test_preempted_requests_give_the_same(self, tight, server):
        grid = {"ar_height": 8, "ar_width": 8}
        with tight.counting("mammoth") as done, ThreadPoolExecutor(7) as pool:
            others = pool.submit(check_together, CASES, tight.client, "mammoth")
            images = list(pool.map(lambda seed: image_of(tight, seed=seed, **grid), range(12)))
            others.result()
        assert done["preemptions"] > 0
        assert all(replica["counters"]["generated_tokens"] for replica in tight.replicas(stage="ar"))
        for image, expected in zip(images, draw(server, seed=0, n=10, **grid).data, strict=False):
            assert_same_image(image, expected.b64_json)

    def test_clients_that_leave_at_any_moment_leave_no_sequence_behind(self, tight):
        body = LARGE_GRID | {"ar_height": 9, "ar_width": 9}

        def leave(seed):
            with leaving(tight, "/v1/images/generations", body):
                time.sleep(random.Random(seed).uniform(0, 0.4))

        with tight.counting("mammoth") as done, ThreadPoolExecutor(8) as pool:
            list(pool.map(leave, range(80)))
        assert done["generated_tokens"] > 0
        check_together(CASES[:6], tight.client, "mammoth")

    def test_a_chat_passes_the_grids_that_fill_the_cache(self, tight):
        with ThreadPoolExecutor(21) as pool:
            grids = [pool.submit(draw, tight, seed=seed, ar_height=9, ar_width=9) for seed in range(21)]
            tight.wait_until(lambda: sum(row["queued"] for row in tight.replicas(stage="ar")) > 20)
            tight.client.completions.create(model="mammoth", prompt="Hi", max_tokens=4)
            assert sum(row["queued"] for row in tight.replicas(stage="ar")) > 6
        assert all(grid.result().data for grid in grids)

    def test_a_pair_that_could_never_fit_is_refused(self, tight):
        with pytest.raises(openai.BadRequestError, match="two sequences"):
            draw(tight, ar_height=13, ar_width=13)
        assert draw(tight, ar_height=13, ar_width=13, ar_cfg_scale=1).data
