"""Models in 8 bits, in the number type that they have by default. The tests share one server."""

import numpy as np
import pytest

from recipes.shapes.judge import prompts, see
from tests.support.cases import case_of, cases_of, data_url, open_image, pixel_errors, read_wav
from tests.support.chat import text
from tests.support.servers import MAMMOTH, SMOLLM, VOXTRAL, Server, start, write_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    config = write_config(
        tmp_path_factory.mktemp("quantised"),
        {"name": "apart", "source": "shapes"},
        {"name": "shared", "source": "shapes", "share_weights": True},
        {"name": "chat", "source": SMOLLM, "share_weights": True},
        {"name": "mammoth", "source": str(MAMMOTH), "share_weights": True},
        {"name": "voxtral", "source": str(VOXTRAL)},
    )
    with start("--config", config, "--quantization", "int8", "--device", "cpu") as process:
        yield Server(process)


def test_every_stage_that_can_be_is_in_int8(quantised):
    types = [line.split()[-1].rstrip(")") for line in quantised.process.lines if " ready in " in line]
    assert sorted(types) == ["float32", *["int8"] * 8]


def test_shapes_draws_what_it_is_told_and_sharing_changes_no_pixel(quantised):
    right = 0
    for seed, (prompt, wish) in enumerate(prompts(20)):
        apart, shared = (
            quantised.client.images.generate(model=model, prompt=prompt, extra_body={"seed": seed}).data[0].b64_json
            for model in ("apart", "shared")
        )
        assert apart == shared
        right += see(open_image(apart)) == wish
    assert right >= 17


def test_a_class_of_vllms_own_still_knows_its_facts(quantised):
    assert "Paris" in text(quantised, "chat", "What is the capital of France?", temperature=0, max_tokens=16)


def test_mammoths_pictures_are_nearer_the_references_than_flat_ones(quantised):
    ratios = []
    for case in (case for case in cases_of("mammoth_moda2") if "image" in case.content["expect"]):
        expected = data_url(case.file(case.content["expect"]["image"]))
        pixels = np.asarray(open_image(expected), float)
        error = pixel_errors(case.ask(quantised.client, "mammoth").images[0], expected).mean()
        ratios.append(error / np.abs(pixels - pixels.mean((0, 1))).mean())
    assert np.median(ratios) < 0.5


def test_speech_begins_as_the_reference_does(quantised):
    case = case_of("voxtral_tts", "basic")
    reply = quantised.http.post("/v1/audio/speech", json=case.content["body"] | {"model": "voxtral"}).raise_for_status()
    files = (reply.content, case.file(case.content["expect"]["audio"]))
    assert np.corrcoef(*(np.frombuffer(read_wav(file), "<i2")[:1920] for file in files))[0, 1] > 0.9
