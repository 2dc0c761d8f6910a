"""The whole server on CUDA, with graphs and compiled blocks, which `make test-gpu` runs.

Flash attention needs 16 bits, in which a miniature's random weights soon take another token, and a frame of speech
another code. So the bounds are on what comes before that: they hold for bfloat16 on a CPU, where
`GPU_TESTS_DEVICE=cpu` runs these tests.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml

from baton.models.attention import Sequences
from baton.models.fp8 import fp8_linear, multiplies_fp8, to_fp8
from tests.support.cases import cases_of, data_url, pixel_errors, read_wav
from tests.support.chat import text
from tests.support.servers import BAGEL, MAMMOTH, MINICPM, VOXTRAL, Server, start

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("GPU_TESTS_DEVICE", "cuda")
SOURCES = {"bagel": BAGEL, "mammoth": MAMMOTH, "voxtral": VOXTRAL, "minicpm": MINICPM}
MEAN_PIXEL_ERROR = {"bagel": 8, "mammoth": 8, "bagel-fp8": 30, "mammoth-fp8": 30}


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("head_size", [120, 128])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2**-6), (torch.float32, 1e-5)])
def test_attention_on_the_device_is_that_of_the_host(dtype, error, head_size, heads_first):
    def attend(device, dtype):
        queries, keys, values = heads.to(device, dtype).split([6, 2, 2], 1)
        runs = [run.to(device, dtype).transpose(0, 1) for run in context.split([700, 33])]
        views = [(run.contiguous() if heads_first else run)[None].chunk(2, -1) for run in runs]
        return Sequences.of([258, 258, 7], queries).attend_beside(queries, keys, values, [views, [], views[1:]])

    torch.manual_seed(0)
    heads, context = torch.randn(523, 10, head_size).bfloat16(), torch.randn(733, 2, 2 * head_size).bfloat16()
    exact = attend("cpu", torch.float64)
    assert ((attend(DEVICE, dtype).cpu() - exact).norm(dim=1) < error * exact.norm(dim=1)).all()


def test_a_product_in_8_bits_on_the_device_is_near_the_exact_one():
    torch.manual_seed(0)
    rows, weight = (torch.randn(count, 256, device=DEVICE) * torch.rand(count, 1, device=DEVICE) for count in (5, 96))
    product = fp8_linear(rows.bfloat16(), *to_fp8(weight), multiplies_fp8(rows.device))
    assert (product - rows @ weight.T).norm() < 2**-4 * (rows @ weight.T).norm()


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    models = [{"name": name, "source": str(source)} for name, source in SOURCES.items()]
    models += [model | {"name": f"{model['name']}-fp8", "quantization": "fp8"} for model in models[:2]]
    models.append(models[1] | {"name": "eager", "stages": {"ar": {"engine": {"enforce_eager": True}}}})
    (config := tmp_path_factory.mktemp("gpu") / "baton.yaml").write_text(yaml.safe_dump({"models": models}))
    with start("--config", config, "--dtype", "bfloat16", "--device", DEVICE) as process:
        yield Server(process)


def answers(server, model, kind):
    """Of all the family's cases that expect that kind of answer, sent together."""
    cases = [case for case in cases_of(SOURCES[model.partition("-")[0]].parent.name) if kind in case.content["expect"]]
    with ThreadPoolExecutor(8) as pool:
        return zip(cases, pool.map(lambda case: case.ask(server.client, model), cases), strict=True)


@pytest.mark.parametrize("model", MEAN_PIXEL_ERROR)
def test_images_are_near_the_references(gpu, model):
    errors = [
        pixel_errors(answer.images[0], data_url(case.file(case.content["expect"]["image"]))).mean()
        for case, answer in answers(gpu, model, "image")
    ]
    print(model, np.round(errors, 1))
    assert np.median(errors) < MEAN_PIXEL_ERROR[model]
    assert max(errors) < 4 * MEAN_PIXEL_ERROR[model]  # a case whose thought or grid took another token


@pytest.mark.parametrize("model", ["bagel", "mammoth", "minicpm"])
def test_texts_begin_as_the_references_do(gpu, model):
    same = [
        (answer.thought or answer.text)[:3] == case.content["expect"]["text"][:3]
        for case, answer in answers(gpu, model, "text")
    ]
    print(model, same)
    assert np.mean(same) >= 0.6


def test_speech_begins_as_the_references_do(gpu):
    likeness = []
    for case in (case for case in cases_of("voxtral_tts") if str(case) != "clone"):
        reply = gpu.http.post("/v1/audio/speech", json=case.content["body"] | {"model": "voxtral"}).raise_for_status()
        files = (reply.content, case.file(case.content["expect"]["audio"]))
        likeness.append(np.corrcoef(*(np.frombuffer(read_wav(file), "<i2")[:1920] for file in files))[0, 1])
    print(np.round(likeness, 2))
    assert np.median(likeness) > 0.9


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

    pairs = list(zip(mixed("mammoth"), mixed("eager"), strict=True))
    assert sum(graphed == eager for graphed, eager in pairs[1::2]) >= 6
    assert np.median([pixel_errors(*pair).mean() for pair in pairs[::2]]) < 2
