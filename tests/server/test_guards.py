"""Keys, limits, the queue, deadlines and retries. The gateway is real, and its stages are scripts."""

import asyncio
import json
import time
import tracemalloc

import numpy as np
import pytest

from baton.errors import Interrupted
from baton.server.middleware import OPEN_PATHS
from baton.server.pipelines import context
from baton.stages.ar.client import Tokens
from tests.support.audio import ffmpeg
from tests.support.cases import data_url, events_of, noise_png, png
from tests.support.chat import picture, user, video
from tests.support.gateways import CHAT, DRAW, HELLO, SPEAK, gateway, post
from tests.support.servers import VOXTRAL
from tests.support.videos import encode, numbered


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(context, "PAUSE_SECONDS", 0)


def test_every_route_but_a_few_needs_one_of_the_keys():
    client = gateway(api_key="first", api_keys=["second"])
    paths = asyncio.run(client.get("/openapi.json", headers={"authorization": "Bearer first"})).json()["paths"]
    assert OPEN_PATHS & paths.keys() == {"/health", "/health/live", "/v1/audio/voices"}
    for path in {*paths, "/docs", "/openapi.json"} - OPEN_PATHS - {"/v1/images/files/{name}"}:
        assert asyncio.run(client.get(path)).status_code == post(client, path).status_code == 401
    statuses = [
        post(client, CHAT, HELLO, headers={"authorization": f"Bearer {key}"}).status_code
        for key in ("second", "secon", "")
    ]
    assert statuses == [200, 401, 401]


@pytest.mark.parametrize(
    ("origins", "allowed"), [([], None), (["https://a.test"], "https://a.test"), (["https://b.test"], None)]
)
def test_another_origin_is_let_in_only_if_it_is_configured(origins, allowed):
    headers = {"origin": "https://a.test", "access-control-request-method": "POST"}
    response = asyncio.run(gateway(cors_origins=origins, api_key="key").options(CHAT, headers=headers))
    assert response.headers.get("access-control-allow-origin") == allowed


def test_a_body_past_the_limit_is_refused_without_being_kept():
    async def pieces():
        while True:
            yield b" " * (1 << 20)

    client = gateway(limits={"body_bytes": 200 << 20})
    assert post(client, CHAT, content=pieces(), headers={"content-length": str(1 << 40)}).status_code == 413
    tracemalloc.start()
    response, (_, peak), _ = post(client, CHAT, content=pieces()), tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")
    assert peak < 50 << 20


def sound(seconds):
    silence = ffmpeg(
        (VOXTRAL.parent / "cases" / "in_voice.wav").read_bytes(), "-af", f"apad=whole_dur={seconds}", "-f", "flac"
    )
    return {"type": "audio_url", "audio_url": {"url": data_url(silence)}}


@pytest.mark.parametrize(
    ("limit", "most", "route", "body"),
    [
        ("json_depth", 9, CHAT, lambda n: HELLO | {"unknown": json.loads("[" * n + "]" * n)}),
        ("json_values", 90, CHAT, lambda n: HELLO | {"unknown": [0] * (n - 5)}),
        (
            "prompt_characters",
            9,
            CHAT,
            lambda n: {"messages": [user("a"), user([{"type": "text", "text": "a" * (n - 1)}])]},
        ),
        ("prompt_characters", 9, "/v1/completions", lambda n: {"prompt": ["a", "a" * (n - 1)]}),
        (
            "prompt_characters",
            99,
            CHAT,
            lambda n: {"messages": [user([{"type": "refusal", "refusal": "a" * (n - 15)}])]},
        ),
        ("option_characters", 99, CHAT, lambda n: HELLO | {"stop": "a" * n}),
        ("message_parts", 9, CHAT, lambda n: {"messages": [user(["a"] * (n - 1))]}),
        ("choices", 3, CHAT, lambda n: HELLO | {"n": n}),
        ("choices", 3, "/v1/completions", lambda n: {"prompt": [[1]] * n}),
        ("image_prompt_characters", 9, DRAW, lambda n: {"prompt": "a" * n}),
        ("image_prompt_characters", 9, DRAW, lambda n: {"prompt": "a", "negative_prompt": "a" * n}),
        ("images", 12, DRAW, lambda n: {"prompt": "a", "n": n}),
        ("steps", 300, DRAW, lambda n: {"prompt": "a", "num_inference_steps": n}),
        ("speech_characters", 9, SPEAK, lambda n: {"input": "a" * n, "voice": "alloy"}),
        ("image_pixels", 9, CHAT, lambda n: {"messages": [user([picture(noise_png(0, 1, n))])]}),
        (
            "video_seconds",
            2,
            CHAT,
            lambda n: {"model": "minicpm", "messages": [user([video(encode(numbered(10 * n)))])]},
        ),
        ("audio_seconds", 5, CHAT, lambda n: {"model": "minicpm", "messages": [user([sound(n - 0.1)])]}),
    ],
)
def test_a_request_at_a_limit_reaches_its_stage_and_one_past_it_does_not(limit, most, route, body):
    async def script(*_, **__):
        calls.append(1)
        raise Interrupted("reached")
        yield

    calls, client = [], gateway(script, limits={limit: most, "retries": 0})
    refusal = post(client, route, body(most + 1))
    assert (refusal.status_code, calls) == (413 if limit == "json_values" else 400, [])
    assert str(most) in refusal.text
    assert "reached" in post(client, route, body(most)).text


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_a_400_wherever_it_stands(number):
    response = post(gateway(), CHAT, content=json.dumps(HELLO | {"logit_bias": {"1": 7}}).replace("7", number))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "logit_bias")


def test_decoded_pictures_count_among_the_bytes_under_way():
    flat = picture(png(np.zeros((500, 500, 3), np.uint8)))
    statuses = [
        post(gateway(limits={"pending_bytes": 1_500_000}), CHAT, {"messages": [user([flat] * count)]}).status_code
        for count in (1, 3)
    ]
    assert statuses == [200, 429]


def test_the_queue_is_bounded_by_work_and_drawing_leaves_chat_its_own():
    async def script(method, *_, **__):
        if method == "draw":
            waiting.release()
            await asyncio.Event().wait()
        yield "{}"

    async def scene():
        client, small = gateway(script, queue={"image_tokens": 1000}), {"prompt": "a", "size": "16x16"}
        admitted = []
        for body in (small, small, {"prompt": "larger than all the room"}):
            admitted.append(asyncio.create_task(client.post(DRAW, json=body)))
            await asyncio.wait_for(waiting.acquire(), 60)
        refusal = await client.post(DRAW, json=small)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
        assert (await client.post(CHAT, json=HELLO)).status_code == 200
        admitted[-1].cancel()
        await asyncio.wait(admitted[-1:])
        admitted.append(asyncio.create_task(client.post(DRAW, json=small)))
        await asyncio.wait_for(waiting.acquire(), 60)

    waiting = asyncio.Semaphore(0)
    asyncio.run(scene())


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_without_output_is_given_up(stream):
    async def script(*_, **__):
        for _ in range(6 * stream):
            await asyncio.sleep(0.1)
            yield "data: {}\n\n"
        await asyncio.Event().wait()

    response = post(gateway(script, limits={"silence_seconds": 0.5}), CHAT, HELLO | {"stream": stream})
    *earlier, last = events_of(response.text) if stream else [response.json()]
    assert (response.status_code, len(earlier)) == ((200, 6) if stream else (504, 0))
    assert last["error"]["code"] == "deadline_exceeded"


@pytest.mark.parametrize(("working_seconds", "status"), [(9, 200), (0.3, 504)])
def test_a_request_that_advances_without_output_is_not_given_up(working_seconds, status):
    async def script(*_, **__):
        began.append(time.monotonic())
        await asyncio.sleep(2)
        yield "{}"

    async def idle_seconds(_):
        return max(0.0, time.monotonic() - began[0] - working_seconds)

    began = []
    client = gateway(script, idle_seconds=idle_seconds, limits={"silence_seconds": 0.5})
    assert post(client, CHAT, HELLO).status_code == status


@pytest.mark.parametrize(("deaths", "status"), [(2, 200), (3, 503)])
def test_retries_are_bounded(deaths, status):
    async def script(*_, **__):
        if next(calls) < deaths:
            raise Interrupted("lost")
        yield "{}"

    calls = iter(range(9))
    assert (post(gateway(script), CHAT, HELLO).status_code, next(calls)) == (status, 3)


@pytest.mark.parametrize(
    ("again", "shown", "reason"), [("one two", "one two", "drawn"), ("other", "one", "same thought")]
)
def test_a_thought_that_is_written_again_is_shown_once_or_fails_if_it_differs(again, shown, reason):
    async def script(method, *_, **__):
        if method == "draw":
            raise Interrupted("drawn")
        for letter in (text := next(attempts)):
            yield Tokens((1,), letter)
        if text == "one":
            raise Interrupted("lost")

    attempts = iter(["one", again])
    *chunks, last = events_of(
        post(gateway(script), CHAT, HELLO | {"modalities": ["image"], "think": True, "stream": True}).text
    )
    assert "".join(chunk["choices"][0]["delta"].get("reasoning", "") for chunk in chunks) == shown
    assert reason in last["error"]["message"]


def test_a_fault_of_the_server_shows_no_path_and_logs_no_prompt_or_key(caplog):
    async def script(*_, **__):
        raise FileNotFoundError("/srv/models/weights")
        yield

    body, key = {"messages": [user("secret " + "prompt")]}, "secret " + "key"
    response = post(gateway(script, api_key=key), CHAT, body, headers={"authorization": f"Bearer {key}"})
    assert (response.status_code, "/srv" in response.text) == (500, False)
    assert "/srv/models/weights" in caplog.text
    assert "secret" not in caplog.text


def test_a_request_is_counted_by_how_it_ended_and_a_client_cannot_make_up_labels():
    async def breaks(*_, **__):
        yield "data: {}\n\n"
        raise Interrupted("Lost.")

    client = gateway(breaks)
    assert post(client, CHAT, HELLO | {"model": "bagel", "stream": True, "n": 2}).status_code == 200
    post(client, CHAT, HELLO)
    post(client, CHAT, HELLO | {"model": "made-up"})
    post(client, "/v1/made-up")
    families = {
        family.name: [one for one in family.samples if one.value]
        for family in client._transport.app.state.metrics.own([])
    }
    assert [[one.labels[name] for name in ("route", "model", "status")] for one in families["baton_requests"]] == [
        [CHAT, "bagel", "503"],
        [CHAT, "bagel", "200"],
        [CHAT, "", "404"],
        ["other", "", "404"],
    ]
    assert [one.labels["code"] for one in families["baton_errors"]] == [
        "stage_unavailable",
        "model_not_found",
        "not_found",
    ]


@pytest.mark.parametrize(("given", "is_kept"), [("a-1.b:c", True), ("a b", False), ("x" * 129, False)])
def test_a_clients_request_id_is_kept_if_it_is_safe_to_log(given, is_kept):
    told = post(gateway(), CHAT, HELLO, headers={"x-request-id": given}).headers["x-request-id"]
    assert (told == given, len(told) > 0) == (is_kept, True)
