"""No input, however wrong, gives a 500 or kills a replica."""

import io

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from PIL import Image
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from tests.support.cases import noise_png
from tests.support.chat import picture, user, video
from tests.support.fuzz import assert_no_fault, fault_in, mutated_clips, mutations
from tests.support.videos import encode, numbered

QUICK = {
    "max_tokens": 2,
    "max_completion_tokens": 2,
    "num_inference_steps": 2,
    "max_output_tokens": 2,
    "max_new_tokens": 2,
    "n": 2,
}
ROUTES = {
    "chat/completions": "bagel",
    "completions": "minicpm",
    "images/generations": "bagel",
    "images/edits": "bagel",
    "audio/speech": "voxtral",
    "responses": "bagel",
    "tokenize": "minicpm",
    "detokenize": "minicpm",
    "embeddings": None,  # no model of this server does these
    "audio/transcriptions": None,
    "audio/translations": None,
}
ODD = [
    -1,
    0,
    2**31,
    -(2**63) - 1,
    1e300,
    1e-300,
    "nan",
    "",
    "x",
    True,
    [],
    [-1],
    [2**40],
    [[]],
    [""],
    {},
    {"-1": 1},
    {"type": "x"},
]


@pytest.fixture(autouse=True)
def _no_replica_dies(server):
    before = [row["pid"] for row in server.replicas()]
    yield
    server.wait_until(server.is_idle)
    assert [row["pid"] for row in server.replicas()] == before


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_fault(server, mode):
    def try_out(operation):
        @settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            if "http" in repr(case.body).lower():  # the server would fetch it
                return
            if isinstance(case.body, dict):
                large = (
                    name
                    for name, most in QUICK.items()
                    if not isinstance(one := case.body.get(name), str | list | dict) and (one is None or one > most)
                )
                case.body |= {name: QUICK[name] for name in large} | {
                    "model": ROUTES[operation.path.removeprefix("/v1").removeprefix("/")]
                }
            response = case.call(base_url=server.url, timeout=300)
            statuses.add(response.status_code)
            assert not fault_in(response)

        send()

    statuses, schema = set(), schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    for operation in (result.ok() for result in schema.get_all_operations()):
        if mode == schemathesis.GenerationMode.POSITIVE or operation.method.lower() == "post":
            try_out(operation)
    assert statuses >= ({200, 400} if mode == schemathesis.GenerationMode.POSITIVE else {400})


@pytest.mark.parametrize(
    ("route", "schema", "base"),
    [
        ("/v1/chat/completions", ChatCompletionRequest, {"model": "bagel", "messages": [user("Hi")]}),
        ("/v1/chat/completions", ChatCompletionRequest, {"model": "minicpm", "messages": [user("Hi")]}),
        ("/v1/completions", CompletionRequest, {"model": "mammoth", "prompt": "Hi"}),
    ],
    ids=["bagel", "minicpm", "mammoth"],
)
def test_no_value_of_a_field_of_vllms_is_a_fault(server, route, schema, base):
    bodies = [base | {"max_tokens": 2, "temperature": 1, name: value} for name in schema.model_fields for value in ODD]
    assert assert_no_fault(server, route, bodies) >= {200, 400}


@pytest.mark.parametrize(
    ("name", "value"), [("repetition_penalty", 1e-300), ("temperature", "nan"), ("structured_outputs", True)]
)
def test_a_value_that_vllm_lets_through_is_a_400_that_names_its_field(server, name, value):
    response = server.http.post("/v1/chat/completions", json={"model": "bagel", "messages": [user("Hi")], name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def saved(format):
    Image.open(io.BytesIO(noise_png(0, 24, 32))).save(file := io.BytesIO(), format)
    return file.getvalue()


def chat_about(model, part):
    return {"model": model, "messages": [user([part])], "max_tokens": 1}


def test_no_mutated_image_is_a_fault(server):
    files = [
        one for format in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "avif") for one in mutations(saved(format), 15)
    ]
    bodies = [chat_about(("bagel", "mammoth")[index % 2], picture(file)) for index, file in enumerate(files)]
    assert assert_no_fault(server, "/v1/chat/completions", bodies) == {200, 400}


def test_no_mutated_video_is_a_fault(server):
    files = [one for format in ("mp4", "webm", "mpegts", "avi") for one in mutations(encode(numbered(12), format), 10)]
    assert assert_no_fault(server, "/v1/chat/completions", [chat_about("minicpm", video(file)) for file in files]) == {
        200,
        400,
    }


def test_no_mutated_clip_in_a_chat_is_a_fault(server):
    bodies = [chat_about("minicpm", {"type": "audio_url", "audio_url": {"url": url}}) for url in mutated_clips()]
    assert assert_no_fault(server, "/v1/chat/completions", bodies) == {400}
