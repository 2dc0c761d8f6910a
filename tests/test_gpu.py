"""The whole server on CUDA, with graphs and compiled blocks, which `make test-gpu` runs.

Flash attention needs 16 bits, in which a miniature's random weights soon take another token, and a frame of speech
another code. So the bounds are on what comes before that: they hold for bfloat16 on a CPU, where
`GPU_TESTS_DEVICE=cpu` runs these tests. Each test also shows that a spoiled answer fails its bound.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import numpy as np
import pytest
import torch

from baton.kernels.attention import Sequences
from baton.kernels.quantisation import FP8, INT8, quantise, quantised_linear
from baton.stages.runtime.weights.blocks import open_block
from tests.support.cases import cases_of, data_url, open_image, pixel_errors, png, read_wav
from tests.support.chat import text
from tests.support.servers import BAGEL, MAMMOTH, MINICPM, VOXTRAL, Server, start, write_config

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("GPU_TESTS_DEVICE", "cuda")
SOURCES = {"bagel": BAGEL, "mammoth": MAMMOTH, "voxtral": VOXTRAL, "minicpm": MINICPM}
# Of 255. A flat picture errs by 28 or more.
MEDIAN_ERROR = {"bagel": 4, "bagel-fp8": 8, "bagel-int8": 8, "mammoth": 8, "mammoth-fp8": 16, "mammoth-int8": 16}
WORST_ERROR = 24  # of a case whose thought or grid took another token
LEAST_AGREEMENT = 0.4  # the median share of a text that comes before its first difference


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("head_size", [120, 128])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2**-6), (torch.float32, 1e-5)])
def test_attention_on_the_device_is_that_of_the_host(dtype, error, head_size, heads_first):
    def attend(device, dtype, first_runs=2):
        queries, keys, values = heads.to(device, dtype).split([6, 2, 2], 1)
        runs = [run.to(device, dtype).transpose(0, 1) for run in context.split([700, 33])]
        views = [(run.contiguous() if heads_first else run)[None].chunk(2, -1) for run in runs]
        contexts = [views[:first_runs], [], views[1:]]
        return Sequences.of([258, 258, 7], queries).attend_with_context(queries, keys, values, contexts)

    def is_near(result):
        return ((result.cpu() - exact).norm(dim=1) < error * exact.norm(dim=1)).all()

    torch.manual_seed(0)
    heads, context = torch.randn(523, 10, head_size).bfloat16(), torch.randn(733, 2, 2 * head_size).bfloat16()
    exact = attend("cpu", torch.float64)
    assert is_near(attend(DEVICE, dtype))
    assert not is_near(attend(DEVICE, dtype, first_runs=1))


@pytest.mark.parametrize(("count", "width", "outputs"), [(1, 256, 96), (5, 250, 90), (5000, 256, 96)])
@pytest.mark.parametrize(("stored", "error"), [(FP8, 2**-4), (INT8, 2**-5)])
def test_a_product_in_8_bits_on_the_device_is_near_the_exact_one(stored, error, count, width, outputs):
    def is_near(values, scales):
        return (quantised_linear(rows.bfloat16(), values, scales) - exact).norm() < error * exact.norm()

    torch.manual_seed(0)
    rows, weight = (torch.randn(n, width, device=DEVICE) * torch.rand(n, 1, device=DEVICE) for n in (count, outputs))
    exact, (values, scales) = rows @ weight.T, quantise(weight, stored)
    assert is_near(values, scales)
    assert not is_near(values, scales.roll(1, 0))


def test_a_block_of_shared_memory_is_the_same_through_its_descriptor():
    first = open_block(torch.device(DEVICE), 3000, None)
    second = open_block(torch.device(DEVICE), 3000, first.descriptor)
    for value in (7, 8):
        first.bytes_at(512, 2000).fill_(value)
        assert second.bytes_at(512, 2000).cpu().tolist() == [value] * 2000


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    models = [{"name": name, "source": str(source)} for name, source in SOURCES.items()]
    models += [
        model | {"name": f"{model['name']}-{scheme}", "quantization": scheme}
        for model in models[:2]
        for scheme in ("fp8", "int8")
    ]
    models.append(models[1] | {"name": "eager", "stages": {"ar": {"engine": {"enforce_eager": True}}}})
    config = write_config(tmp_path_factory.mktemp("gpu"), *models)
    with start("--config", config, "--dtype", "bfloat16", "--device", DEVICE) as process:
        yield Server(process)


def answers(server, model, kind):
    """Of all the family's cases that expect that kind of answer, sent together."""
    cases = [case for case in cases_of(SOURCES[model.partition("-")[0]].parent.name) if kind in case.content["expect"]]
    with ThreadPoolExecutor(8) as pool:
        return zip(cases, pool.map(lambda case: case.ask(server.client, model), cases), strict=True)


def flat(image):
    """A picture of the same size, all in its mean colour."""
    pixels = np.asarray(open_image(image))
    return data_url(png(np.broadcast_to(pixels.mean((0, 1)), pixels.shape).astype(np.uint8)))


def upside_down(image):
    return data_url(png(np.asarray(open_image(image))[::-1]))


@pytest.mark.parametrize("model", MEDIAN_ERROR)
def test_images_are_near_the_references(gpu, model):
    def errors(spoil):
        return [pixel_errors(spoil(drawn), expected).mean() for drawn, expected in pairs]

    pairs = [
        (answer.images[0], data_url(case.file(case.content["expect"]["image"])))
        for case, answer in answers(gpu, model, "image")
    ]
    print(model, np.round(ours := errors(lambda image: image), 1))
    assert np.median(ours) < MEDIAN_ERROR[model]
    assert max(ours) < WORST_ERROR
    for spoil in (flat, upside_down):
        assert min(errors(spoil)) > max(MEDIAN_ERROR[model], WORST_ERROR)


def share_that_agrees(written, expected):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(written, expected, strict=False)))) / len(expected)


@pytest.mark.parametrize("model", ["bagel", "mammoth", "minicpm"])
def test_texts_go_as_the_references_do(gpu, model):
    def agreement(texts):
        return np.median(list(map(share_that_agrees, texts, expected)))

    cases, given = zip(*answers(gpu, model, "text"), strict=True)
    written, expected = [one.thought or one.text for one in given], [case.content["expect"]["text"] for case in cases]
    print(model, agreement(written))
    assert agreement(written) > LEAST_AGREEMENT
    assert agreement([text[:8] for text in written]) < LEAST_AGREEMENT  # right for its first token or two
    assert agreement(written[1:] + written[:1]) < LEAST_AGREEMENT  # the answers to other questions


def test_speech_begins_as_the_references_do(gpu):
    def likeness(**fields):
        each = []
        for case in (case for case in cases_of("voxtral_tts") if str(case) != "clone"):
            body = case.content["body"] | {"model": "voxtral"} | fields
            files = (
                gpu.http.post("/v1/audio/speech", json=body).raise_for_status().content,
                case.file(case.content["expect"]["audio"]),
            )
            each.append(np.corrcoef(*(np.frombuffer(read_wav(file), "<i2")[:1920] for file in files))[0, 1])
        print(np.round(each, 2))
        return np.median(each)

    assert likeness() > 0.9 > likeness(seed=999)


def test_graphs_route_grids_and_chats_as_eager_steps_do(gpu):
    def mixed(model):
        def ask(index):
            if index % 2:
                return text(gpu, model, f"Count to {index}.", temperature=0, max_tokens=6)
            fields = {"temperature": 0, "seed": 1, "num_inference_steps": 2, "ar_height": 3, "ar_width": 3}
            return (
                gpu.client.images.generate(model=model, prompt=f"{index}", size="32x32", extra_body=fields)
                .data[0]
                .b64_json
            )

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(ask, range(16)))

    def compare(eager):
        """How many texts are the same, and the median error of the pictures."""
        pairs = list(zip(graphed, eager, strict=True))
        return sum(one == other for one, other in pairs[1::2]), np.median(
            [pixel_errors(*two).mean() for two in pairs[::2]]
        )

    graphed, eager = mixed("mammoth"), mixed("eager")
    (same, error), (same_if_mixed_up, error_if_mixed_up) = compare(eager), compare(eager[2:] + eager[:2])
    assert same >= 6 > same_if_mixed_up
    assert error < 2 < error_if_mixed_up
