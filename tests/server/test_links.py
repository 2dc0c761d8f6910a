"""Images behind links."""

import asyncio

import httpx
import numpy as np
import pytest

from baton.errors import Overloaded
from baton.server.media import links
from baton.server.media.links import LinkStore
from baton.stages.diffusion.client import Picture
from tests.support.cases import assert_same_image, data_url
from tests.support.gateways import DRAW, gateway, get, post

SMALL = {"model": "bagel", "prompt": "a fox", "size": "32x32", "extra_body": {"num_inference_steps": 2, "seed": 1}}
LINKED = {"prompt": "a fox", "size": "32x32", "response_format": "url"}
KEY = {"authorization": "Bearer key"}


def test_a_link_gives_the_image_and_can_be_edited(server):
    [linked], [inline] = (
        server.client.images.generate(**SMALL, response_format=one).data for one in ("url", "b64_json")
    )
    response = httpx.get(linked.url, trust_env=False)
    assert (linked.b64_json, response.headers["content-type"]) == (None, "image/png")
    assert_same_image(data_url(response.content), inline.b64_json)
    edits = [
        server.http.post("/v1/images/edits", json=SMALL | {"images": [url]}).json()
        for url in (linked.url, data_url(response.content))
    ]
    assert_same_image(*(edit["data"][0]["b64_json"] for edit in edits))


def drawing(drawn, **settings):
    async def script(method, order, *_, **__):
        drawn.append(order)
        pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
        yield Picture(index=0, pixels=pixels, is_preview=False, step=1)

    return gateway(script, api_key="key", **settings)


def test_a_link_needs_no_key_but_its_whole_name():
    client = drawing([])
    url = post(client, DRAW, LINKED, headers=KEY).json()["data"][0]["url"]
    assert [get(client, one).status_code for one in (url, url[:-6] + url[-5:], "/v1/images/files/")] == [200, 404, 404]


@pytest.mark.parametrize(
    ("settings", "headers", "start"),
    [
        ({}, {}, "http://localhost:8000"),
        ({}, {"host": "baton.test", "x-forwarded-proto": "https"}, "https://baton.test"),
        ({"public_url": "https://proxy.test/baton/"}, {}, "https://proxy.test/baton"),
    ],
)
def test_a_link_begins_as_the_client_knows_the_server(settings, headers, start):
    url = post(drawing([], **settings), DRAW, LINKED, headers=KEY | headers).json()["data"][0]["url"]
    assert url.startswith(f"{start}/v1/images/files/")


def test_a_full_store_refuses_before_drawing():
    client = drawing(drawn := [], limits={"link_bytes": 10_000})
    answers = [post(client, DRAW, LINKED, headers=KEY) for _ in range(3)]
    assert ([answer.status_code for answer in answers], len(drawn)) == ([200, 200, 429], 2)
    assert 3500 < int(answers[2].headers["retry-after"]) <= 3600
    assert post(client, DRAW, LINKED | {"n": 2}, headers=KEY).json()["error"]["param"] == "response_format"


def test_a_link_expires_and_frees_its_room(monkeypatch):
    monkeypatch.setattr(links, "LIFE_SECONDS", 0)

    async def run():
        store = LinkStore()
        path = store.keep(b"image", "png")
        assert await store.behind(path) == b"image"
        with pytest.raises(Overloaded), store.reserving(1, most=5):
            pass
        await asyncio.sleep(0.01)
        with store.reserving(5, most=5):
            assert await store.behind(path) is None

    asyncio.run(run())
