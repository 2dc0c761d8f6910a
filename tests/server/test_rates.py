"""The limits of keys, the wait that a request may have, and what is logged and counted. The stages are scripts."""

import asyncio
import json
import logging

import httpx
import pytest

from baton.config import Config
from baton.errors import Overloaded
from baton.server import rates
from baton.server.media.fetch import Fetcher
from tests.support.cases import data_url, noise_png
from tests.support.chat import picture, user
from tests.support.gateways import CHAT, HELLO, gateway, post


def key(text):
    return {"authorization": f"Bearer {text}"}


def samples(client, name):
    state = client._transport.app.state
    return [one for family in state.metrics.own(state.catalog.models) for one in family.samples if one.name == name]


def test_a_key_has_its_requests_a_minute_and_is_told_how_many_are_left(monkeypatch):
    client = gateway(api_keys=["plain", {"key": "sesame", "name": "team", "requests_per_minute": 2}])
    answers = [post(client, CHAT, HELLO, headers=key("sesame")) for _ in range(3)]
    assert [(one.status_code, one.headers["x-ratelimit-remaining-requests"]) for one in answers] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert answers[-1].json()["error"]["code"] == "rate_limit_exceeded"
    assert 30 < int(answers[-1].headers["retry-after"]) <= 60
    assert post(client, CHAT, HELLO, headers=key("plain")).status_code == 200
    monkeypatch.setattr(rates, "MINUTE", 0)
    assert post(client, CHAT, HELLO, headers=key("sesame")).status_code == 200
    counted = {
        (one.labels["key"], one.labels["status"]): one.value for one in samples(client, "baton_key_requests_total")
    }
    assert {name for name, _ in counted} == {"team", "key-1"}


def test_a_key_has_its_requests_at_once():
    async def slow(*_, **__):
        await asyncio.sleep(0.2)
        yield "{}"

    async def three():
        answers = await asyncio.gather(*(client.post(CHAT, json=HELLO, headers=key("a")) for _ in range(3)))
        return sorted(one.status_code for one in answers)

    client = gateway(slow, api_keys=[{"key": "a", "concurrent_requests": 2}])
    assert asyncio.run(three()) == asyncio.run(three()) == [200, 200, 429]


def test_a_request_that_would_wait_past_its_deadline_is_refused_with_the_time_to_wait():
    async def one_at_a_time(*_, **__):
        async with turn:
            await (stuck.wait() if is_stuck else asyncio.sleep(0.1))
        yield "{}"

    async def scene():
        nonlocal is_stuck
        client = gateway(one_at_a_time, api_keys=["a", "b"])
        for _ in range(3):
            await client.post(CHAT, json=HELLO, headers=key("a"))
        is_stuck, hurried = True, {"x-stainless-read-timeout": "0.2"}
        backlog = [asyncio.create_task(client.post(CHAT, json=HELLO, headers=key("a"))) for _ in range(36)]
        await asyncio.sleep(1)
        refusal = await client.post(CHAT, json=HELLO, headers=key("a") | hurried)
        other = asyncio.create_task(client.post(CHAT, json=HELLO, headers=key("b") | hurried))
        await asyncio.sleep(0.2)
        stuck.set()
        return refusal, await asyncio.gather(other, *backlog)

    turn, stuck, is_stuck = asyncio.Lock(), asyncio.Event(), False
    refusal, others = asyncio.run(scene())
    assert (refusal.status_code, "deadline is 0.2" in refusal.text) == (429, True)
    assert int(refusal.headers["retry-after"]) < 5
    assert {one.status_code for one in others} == {200}


def test_a_refusal_is_logged_at_the_default_level_with_its_code_and_its_keys_name(caplog):
    client = gateway(api_keys=[{"key": "sesame", "name": "team"}])
    with caplog.at_level(getattr(logging, Config().logs.level.upper())):
        post(client, CHAT, {"messages": [{"role": "a secret"}]}, headers=key("sesame"))
    [details] = [record.details for record in caplog.records if hasattr(record, "details")]
    assert details.items() >= {"key": "team", "status": 400, "code": "bad_request", "param": "messages"}.items()
    assert not {"sesame", "secret"} & set(str(details).replace("'", " ").split())


def test_the_errors_that_alerts_watch_begin_at_zero():
    series = samples(gateway(), "baton_errors_total")
    wanted = {"model": "bagel", "route": CHAT, "status": "503", "code": "stage_unavailable"}
    assert [one.value for one in series if wanted.items() <= one.labels.items()] == [0]


def test_a_download_is_stopped_as_soon_as_there_is_no_room_for_it():
    async def endless():
        while True:
            yield bytes(1000)

    async def resolve(_):
        return ["8.8.8.8"]

    def hold(count):
        held.append(count)
        if len(held) == 3:
            raise Overloaded("full")

    held, transport = [], httpx.MockTransport(lambda _: httpx.Response(200, content=endless()))
    with pytest.raises(Overloaded):
        asyncio.run(Fetcher(Config(), resolve, transport).read("http://a.test/", "image", hold=hold))
    assert held == [1000] * 3


def test_a_large_body_means_what_a_small_one_does():
    async def script(_, order, *__, **___):
        orders.append(order)
        yield "{}"

    url, orders = data_url(noise_png(1)), []
    body = {"model": "bagel", "messages": [user([picture(url), url])], "user": url}
    client = gateway(script, limits={"text_bytes": 100_000})
    for padding in (0, 100_000):
        assert post(client, CHAT, content=json.dumps(body) + " " * padding).status_code == 200
    assert (orders[0].prompt, orders[0].body) == (orders[1].prompt, orders[1].body)
    refusal = post(client, CHAT, body | {"unknown": "a" * 100_000})
    assert (refusal.status_code, "100,000 bytes" in refusal.text) == (413, True)
    assert "not valid JSON" in post(client, CHAT, content="{" + " " * 100_000).text
