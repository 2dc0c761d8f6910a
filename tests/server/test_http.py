"""What HTTP clients and proxies do on their defaults."""

import gzip
import json
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urljoin

import pytest

from tests.support.cases import assert_same_image, data_url, noise_png, open_image
from tests.support.gateways import CHAT, DRAW, HELLO, SPEAK, gateway, get, post

SMALL = {"model": "bagel", "prompt": "é狐", "size": "16x16", "num_inference_steps": 2, "seed": 1}


def test_javas_upgrade_is_answered_and_its_connection_outlasts_a_pause(server):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAAB"}
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        for pause in (0, 6):
            time.sleep(pause)
            connection.request("POST", CHAT, json.dumps(HELLO | {"max_tokens": 1}), headers)
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1


def test_a_picture_without_a_file_name_is_the_same_picture(server):
    named, unnamed = (
        server.http.post("/v1/images/edits", data=SMALL, files={"image": (name, noise_png(1))}).json()["data"][0]
        for name in ("a.png", None)
    )
    assert_same_image(named["b64_json"], unnamed["b64_json"])


def test_a_forms_text_is_read_as_in_json(server):
    picture = server.http.post(DRAW, json=SMALL | {"response_format": "file"}).content
    form = server.http.post(DRAW, files={name: (None, str(value)) for name, value in SMALL.items()})
    assert_same_image(form.json()["data"][0]["b64_json"], data_url(picture))


def test_a_compressed_body_is_refused_by_its_encoding():
    response = post(gateway(), CHAT, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert response.status_code == 415
    assert "gzip" in response.text


@pytest.mark.parametrize("half", [rb"\ud83d", rb"\ud83d a", rb"\ude42", rb"\ud83d\n", "🙂".encode()[:2], b"\xe9"])
def test_half_a_character_is_named(half):
    response = post(gateway(), DRAW, content=b'{"prompt": "a %s"}' % half)
    assert "in the middle of a character" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/health", "/health/live"])
def test_health_answers_head(server, path):
    assert server.http.head(path).status_code == 200


@pytest.mark.parametrize("path", ["/v1//chat/completions", "//v1/chat/completions", "/v1/chat/completions/"])
def test_spare_slashes_are_forgiven_but_do_not_spare_the_key(path):
    statuses = [post(gateway(api_key=key), f"http://localhost{path}", HELLO).status_code for key in (None, "key")]
    assert statuses == [200, 401]


def test_an_unknown_route_is_shown():
    response = post(gateway(), "/v1/v1/chat/completions", HELLO)
    assert (response.status_code, "POST /v1/v1/chat/completions" in response.text) == (404, True)


def test_no_link_or_redirect_leaves_a_proxys_prefix():
    outside = "http://proxy.test/baton"
    assert urljoin(f"{outside}/docs/", get(gateway(), "/docs/").headers["location"]) == f"{outside}/docs"
    [server] = get(gateway(), "/openapi.json").json()["servers"]
    assert urljoin(f"{outside}/openapi.json", server["url"]) == f"{outside}/"
    for path in ("/", "/docs", "/docs/start.js", "/v1/models/", "/status/"):
        response = get(gateway(), path) if "status" not in path else get(gateway(families={}), path)
        assert (response.status_code, '="/' in response.text, ': "/' in response.text) == (200, False, False)


def test_other_spellings_of_a_value_are_taken(server):
    drawn = server.http.post(DRAW, json=SMALL | {"output_format": "jpg"}).json()
    assert (drawn["output_format"], open_image(drawn["data"][0]["b64_json"]).format) == ("jpeg", "JPEG")
    body = {"input": "a", "voice": "alloy", "response_format": "wav", "max_new_tokens": 1, "seed": 1}
    first, second = (server.http.post(SPEAK, json=body | {"sample_rate": rate}) for rate in (16000, "16000"))
    assert (second.status_code, second.content) == (200, first.content)


def test_a_mistake_in_a_messages_parts_is_named_as_that():
    response = post(gateway(), CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]})
    assert response.json()["error"]["message"] == "messages.0.content.0.text: Input should be a valid string"
