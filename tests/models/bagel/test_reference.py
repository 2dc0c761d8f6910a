"""BAGEL gives its authors' answers, however the work is cut up."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.cases import assert_same_image, cases_of, check_together, noise_png
from tests.support.chat import ask
from tests.support.servers import BAGEL, altered_copy, running, write_config

CASES = cases_of("bagel")
POISON = "~"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_alone(server, case, stream):
    case.check(server.client, "bagel", stream)


def test_all_cases_together(server):
    with server.counting("bagel") as done:
        check_together(CASES, server.client, "bagel")
    assert done["passes"] < done["steps"]


@pytest.mark.parametrize("case", [case for case in CASES if str(case).startswith(("edit", "understand"))], ids=str)
def test_a_prefix_hit_changes_nothing(server, case):
    case.check(server.client, "bagel")
    with server.counting("bagel") as done:
        case.check(server.client, "bagel")
    assert done["cached_tokens"] >= 32


def test_one_text_with_different_images_of_one_size_is_never_confused(server):
    def edit(seed):
        options = {"seed": 1, "num_inference_steps": 3}
        return server.client.images.edit(prompt="x", image=noise_png(100 + seed), extra_body=options).data[0].b64_json

    with ThreadPoolExecutor(6) as pool:
        cold = list(pool.map(edit, range(6)))
    assert len(set(cold)) == 6
    for seed, image in enumerate(cold):
        assert_same_image(edit(seed), image)


@pytest.mark.slow
class TestWithLittleRoom:
    """A prefill budget of one image segment, a cache of 15 blocks, and a diffusion stage that must queue."""

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, tmp_path_factory):
        def poison(tensors):
            token = Tokenizer.from_file(str(BAGEL / "tokenizer.json")).token_to_id(POISON)
            tensors["language_model.model.embed_tokens.weight"][token] = torch.nan

        folder = tmp_path_factory.mktemp("tight")
        engine = {"max_num_batched_tokens": 83, "num_gpu_blocks_override": 16, "max_model_len": 224}
        stages = {"ar": {"engine": engine}, "diffusion": {"max_jobs": 4, "step_tokens": 150, "pool_tokens": 320}}
        source = altered_copy(BAGEL, folder / "checkpoint", "ema.safetensors", poison)
        with running(
            "--config", write_config(folder, name="bagel", source=str(source), stages=stages, queue={"requests": 32})
        ) as server:
            yield server

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_a_prompt_that_is_split_gives_the_same(self, tight, case):
        case.check(tight.client, "bagel")

    def test_all_cases_together(self, tight):
        check_together(CASES, tight.client, "bagel")
        tight.wait_until(tight.is_idle)

    def test_preempted_requests_give_the_same(self, tight):
        chats = [case for case in CASES if "image" not in case.content["expect"]]
        with tight.counting("bagel") as done:
            check_together(chats * 3, tight.client, "bagel")
        assert done["preemptions"] > 0

    def test_a_context_past_the_configured_limit_is_refused(self, tight):
        with pytest.raises(openai.BadRequestError, match="context limit is 224"):
            tight.client.images.edit(prompt="x", image=[noise_png(seed, 128, 128) for seed in range(2)])

    def test_contexts_that_the_pool_could_never_hold_are_refused(self, tight):
        with tight.counting("bagel") as done:
            for _ in range(100):
                with pytest.raises(openai.BadRequestError, match="holds 320"):
                    tight.client.images.generate(prompt="1" * 200, extra_body={"negative_prompt": "2" * 200})
        assert not done

    def test_a_job_that_fails_frees_its_blocks_and_harms_no_other(self, tight):
        def fail(_):
            with pytest.raises(openai.InternalServerError, match="not finite") as caught:
                tight.client.images.generate(prompt=f"a {POISON}", size="32x32", extra_body={"num_inference_steps": 9})
            assert caught.value.response.headers["x-should-retry"] == "false"

        with ThreadPoolExecutor(2) as pool:
            failures = pool.map(fail, range(12))
            check_together(CASES, tight.client, "bagel")
            list(failures)
        tight.wait_until(tight.is_idle)

    def test_a_failure_in_a_stream_is_its_last_event(self, tight):
        stream = tight.client.images.generate(prompt=POISON, size="16x16", stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            list(stream)

    @pytest.mark.parametrize("stream", [False, True])
    def test_text_from_numbers_that_are_not_finite_is_an_error(self, tight, stream):
        with pytest.raises(openai.APIError, match="not finite"):
            list(ask(tight, "bagel", POISON, max_tokens=4, stream=stream))

    def test_ten_times_the_capacity_gives_only_right_answers_and_429s(self, tight):
        def send(index):
            try:
                images[index % len(images)].check(tight.client, "bagel")
            except openai.RateLimitError as error:
                return int(error.response.headers["retry-after"])

        images, healths = [case for case in CASES if "image" in case.content["expect"]], []
        with ThreadPoolExecutor(320) as pool:
            answers = [pool.submit(send, index) for index in range(320)]
            while not all(answer.done() for answer in answers):
                healths.append(tight.http.get("/health").status_code)
                time.sleep(0.2)
        waits = [answer.result() for answer in answers]
        assert 32 <= waits.count(None) < 320
        assert all(1 <= wait <= 60 for wait in waits if wait is not None)
        assert set(healths) == {200}
        tight.wait_until(tight.is_idle)
