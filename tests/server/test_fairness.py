"""One client's load holds up no other request. Each small request must end while most of the load is still to do."""

import asyncio
import io
import json
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from tests.support.cases import assert_same_image, data_url, noise_png
from tests.support.chat import picture, text, user, video
from tests.support.gateways import CHAT, DRAW, SPEAK
from tests.support.servers import flooding
from tests.support.videos import encode, numbered

pytestmark = pytest.mark.slow

LONG_CHAT = CHAT, {"model": "bagel", "messages": [user("Go on.")], "max_tokens": 20_000, "ignore_eos": True}
SHORT_CHAT = {"messages": [user("Hi")], "max_tokens": 4}
LONG_DRAWING = DRAW, {"model": "bagel", "prompt": "a", "num_inference_steps": 200}
TINY_DRAWING = DRAW, {"model": "bagel", "prompt": "a", "size": "16x16", "num_inference_steps": 4, "seed": 1}
SENTENCE = "The ferry leaves at nine, and the rain had stopped before dawn. "


def total(server, model, stage, *names):
    return sum((row | row["counters"])[name] for row in server.replicas(model, stage) for name in names)


@contextmanager
def growth_of_the_gateway(server):
    """Yields a list that, after the block, has the bytes by which the gateway grew at its peak."""
    pid, growth = server.process.process.pid, []
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = psutil.Process(pid).memory_info().rss
    yield growth
    growth.append(1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) - before)


def test_another_client_is_served_while_one_keeps_the_queue_full(server):
    def status(address):
        return server.http.post(
            CHAT, json=LONG_CHAT[1] | {"max_tokens": 2}, headers={"x-forwarded-for": address}
        ).status_code

    with flooding(server, 110, *LONG_CHAT):
        server.wait_until(lambda: total(server, "bagel", "ar", "running", "queued") >= 100)
        assert status("127.0.0.1") == 429
        assert [status("127.0.0.2") for _ in range(20)] == [200] * 20
        assert total(server, "bagel", "ar", "running", "queued") >= 100


def test_a_drawing_passes_two_hundred_long_chats_and_they_go_on(server):
    alone = server.http.post(DRAW, json=TINY_DRAWING[1]).json()["data"][0]["b64_json"]
    with flooding(server, 200, CHAT, LONG_CHAT[1] | {"max_tokens": 8000}):
        server.wait_until(lambda: total(server, "bagel", "ar", "running", "queued") == 200)
        assert_same_image(server.http.post(DRAW, json=TINY_DRAWING[1]).json()["data"][0]["b64_json"], alone)
        assert total(server, "bagel", "ar", "running", "queued") >= 200
        server.wait_until(lambda: total(server, "bagel", "ar", "running") == 64)


def test_a_tiny_drawing_joins_forty_long_ones_at_once(server):
    before = total(server, "bagel", "diffusion", "images")
    with flooding(server, 40, *LONG_DRAWING):
        server.wait_until(lambda: total(server, "bagel", "diffusion", "running", "queued") == 40)
        assert server.http.post(DRAW, json=TINY_DRAWING[1]).status_code == 200
        assert total(server, "bagel", "diffusion", "images") == before + 1


def test_listeners_who_do_not_read_take_no_turns(server):
    before, ended = total(server, "voxtral", "acoustic", "frames"), server.metric("baton_requests_total", route=SPEAK)
    body = {"model": "voxtral", "voice": "alloy", "response_format": "pcm", "input": SENTENCE * 1500}
    with flooding(server, 5, SPEAK, body):  # as many as the queue holds
        server.wait_until(lambda: total(server, "voxtral", "acoustic", "frames") > before + 300)
        server.wait_until(lambda: stands_still(server, "voxtral", "acoustic", "frames"))
        assert server.metric("baton_requests_total", route=SPEAK) == ended


def stands_still(server, *counter):
    before = total(server, *counter)
    time.sleep(1)
    return total(server, *counter) == before


def test_a_chat_is_answered_in_the_middle_of_a_long_prefill(server):
    before = total(server, "chat", "ar", "prefilled_tokens")
    with flooding(server, 1, "/v1/completions", {"model": "chat", "prompt": list(range(100, 8100)), "max_tokens": 1}):
        server.wait_until(lambda: total(server, "chat", "ar", "prefilled_tokens") > before)
        assert server.http.post(CHAT, json=SHORT_CHAT | {"model": "chat", "max_tokens": 1}).status_code == 200
        assert total(server, "chat", "ar", "prefilled_tokens") - before < 6000


def together(server, count, route, body):
    async def send_all():
        async with httpx.AsyncClient(base_url=server.url, timeout=300) as client:
            return await asyncio.gather(*(client.post(route, json=body) for _ in range(count)))

    return asyncio.run(send_all())


@pytest.mark.parametrize("model", ["bagel", "chat", "mammoth"])
def test_prompts_far_past_the_context_are_refused_without_being_tokenised(server, model):
    with growth_of_the_gateway(server) as growth:
        answers = together(server, 7, CHAT, {"model": model, "messages": [user("word " * 780_000)]})
    assert {one.json()["error"]["code"] for one in answers} == {"context_length_exceeded"}
    assert "the text has more tokens than" in answers[0].text
    assert growth[0] < 400e6


def test_huge_pictures_are_decoded_one_at_a_time(server):
    Image.new("RGB", (11_000, 10_000), "teal").save(file := io.BytesIO(), "png", compress_level=1)
    with growth_of_the_gateway(server) as growth:
        answers = together(
            server, 4, CHAT, SHORT_CHAT | {"model": "bagel", "messages": [user([picture(file.getvalue())])]}
        )
    assert [one.status_code for one in answers] == [200] * 4
    assert growth[0] < 1.2e9  # one of them takes 0.9


def test_a_huge_video_is_held_once_and_gives_the_answer_of_a_small_one(server):
    small, size = encode(numbered(20)), 200_000_000
    padded = small + (size + 8).to_bytes(4, "big") + b"free" + bytes(size)
    options = {"temperature": 0, "max_tokens": 8}
    with growth_of_the_gateway(server) as growth:
        answer = text(server, "minicpm", [video(padded)], **options)
    assert answer == text(server, "minicpm", [video(small)], **options)
    assert growth[0] < 2.5 * size


def test_a_huge_body_gives_the_edit_of_a_small_one(server):
    body = TINY_DRAWING[1] | {"images": [{"image_url": data_url(noise_png(1))}]}
    padded = json.dumps(body).encode() + b" " * (100 << 20)
    small, huge = (server.http.post("/v1/images/edits", content=one) for one in (json.dumps(body), padded))
    assert_same_image(small.json()["data"][0]["b64_json"], huge.json()["data"][0]["b64_json"])


def test_usage_is_counted_and_no_good_speech_counts_as_a_client_that_left(server):
    def counts():
        names = ("key_speech_seconds", "key_images", "key_input_tokens", "key_output_tokens")
        left = sum(server.metric("baton_requests_total", status="499"))
        return [*(sum(server.metric(f"baton_{name}_total")) for name in names), left]

    before, speech = counts(), {"input": "Hi.", "voice": "alloy", "response_format": "wav", "max_new_tokens": 2}
    files = [httpx.post(server.url + SPEAK, json=speech | {"seed": 1}, timeout=60).content for _ in range(25)]
    seconds = sum(len(file.partition(b"data")[2][4:]) for file in files) / 48000
    spoken = counts()
    assert (spoken[0] - before[0], spoken[-1]) == (pytest.approx(seconds), before[-1])
    chat = server.http.post(CHAT, json=SHORT_CHAT).json()["usage"]
    drawing = server.http.post(DRAW, json=TINY_DRAWING[1]).json()["usage"]
    read, written = (
        chat["prompt_tokens"] + drawing["input_tokens"],
        chat["completion_tokens"] + drawing["output_tokens"],
    )
    assert [after - earlier for after, earlier in zip(counts(), spoken, strict=True)] == [0, 1, read, written, 0]
