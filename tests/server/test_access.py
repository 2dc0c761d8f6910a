"""Who is let in, and what a stranger can learn. The gateway is real, and its stages are scripts."""

import os
import re

import pytest
from fastapi import WebSocket
from starlette.testclient import TestClient, WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from baton.config import Config
from baton.errors import StartError
from baton.folders import private_folder
from baton.launch.keys import with_a_key
from baton.models.checkpoint import Checkpoint
from baton.models.registry import open_family
from tests.support.gateways import CHAT, DRAW, FAMILIES, HELLO, SPEAK, first_order, gateway, get, post, scripted_app
from tests.support.servers import MAMMOTH

BROWSER = {"user-agent": "Mozilla/5.0"}
EVIL = {"origin": "https://evil.example"}


@pytest.mark.parametrize(
    ("headers", "settings", "named"),
    [
        (EVIL | {"content-type": "text/plain"}, {}, "cors_origins"),
        (EVIL, {"no_auth": True}, "cors_origins"),
        ({"origin": "null"}, {}, "cors_origins"),
        ({"origin": "http://localhost:3000"}, {"allowed_hosts": ["localhost"]}, "cors_origins"),
        (EVIL, {"allowed_hosts": ["*"]}, "cors_origins"),
        ({"host": "evil.example:8000"}, {}, "allowed_hosts"),
        ({"host": "localhost.evil.example"}, {}, "allowed_hosts"),
        ({"host": "evil.example:8000", "origin": "http://evil.example:8000"}, {"no_auth": True}, "allowed_hosts"),
        ({"host": "printer.local"} | BROWSER, {}, "allowed_hosts"),
        ({"host": "[evil"} | BROWSER, {}, "allowed_hosts"),
    ],
)
def test_a_server_without_a_key_refuses_other_sites(headers, settings, named):
    client = gateway(**settings)
    for response in (post(client, CHAT, HELLO, headers=headers), get(client, "/status", headers=headers)):
        assert response.status_code == 403
        assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({"origin": "http://localhost:8000"} | BROWSER, {}),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, {}),
        (EVIL, {"cors_origins": ["https://evil.example"]}),
        (EVIL, {"cors_origins": ["*"]}),
        (EVIL | {"host": "evil.example", "authorization": "Bearer key"}, {"api_key": "key"}),
        ({"host": "ai.example", "origin": "https://ai.example"}, {"allowed_hosts": ["AI.example"]}),
        ({"origin": "https://ai.example"}, {"allowed_hosts": ["ai.example"]}),
        ({"host": "192.0.2.7:8000", "origin": "http://192.0.2.7:8000"}, {"no_auth": True}),
        ({"host": "ai.example"}, {"no_auth": True}),
        ({"host": "baton", "user-agent": "Mozilla/5.0 (Linux) PowerShell/7.4"}, {}),
        *(({"host": host}, {}) for host in ("baton:8000", "host.docker.internal:8000", "192.0.2.7")),
    ],
)
def test_its_own_pages_and_programs_notice_nothing(headers, settings):
    assert post(gateway(**settings), CHAT, HELLO, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("host", "settings", "keys"),
    [
        *((host, {}, ["spare"]) for host in ("0.0.0.0", "::", "192.0.2.7", "")),
        *((host, {}, []) for host in ("127.0.0.1", "::1", "localhost")),
        ("0.0.0.0", {"no_auth": True}, []),
        ("0.0.0.0", {"api_keys": ["mine"]}, ["mine"]),
        *(("0.0.0.0", {"published_at": at}, []) for at in ("127.0.0.1:8000", "[::1]:80")),
        *(("0.0.0.0", {"published_at": at}, ["spare"]) for at in ("0.0.0.0:8000", "8000")),
    ],
)
def test_a_server_beyond_loopback_makes_a_key_and_prints_it(host, settings, keys):
    said = []
    assert with_a_key(Config(**settings), host, "spare", said.append).keys == keys
    assert ("BATON_API_KEY=spare" in "".join(said)) == (keys == ["spare"])


@pytest.mark.parametrize("route", ["/health", "/health?model=x", "/v1/audio/voices?model=x"])
def test_a_stranger_learns_no_name_of_a_model(route):
    client = gateway(api_key="key")
    stranger, member = get(client, route), get(client, route, headers={"authorization": "Bearer key"})
    assert stranger.status_code == member.status_code >= 400
    assert [any(name in response.text for name in FAMILIES) for response in (stranger, member)] == [False, True]


def test_the_reference_loads_only_the_servers_own_files():
    page = get(client := gateway(), "/docs")
    links = set(re.findall(r'(?:src|href)="([^"]+)"', page.text)) - {"data:,"}
    assert len(links) == 3
    assert all("//" not in link and get(client, f"/{link}").status_code == 200 for link in links)
    assert "default-src 'self'" in page.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("route", "body", "salts_of"),
    [
        (CHAT, HELLO, lambda order: [order.body["cache_salt"]]),
        (CHAT, HELLO | {"model": "minicpm", "cache_salt": "own"}, lambda order: [order.body["cache_salt"]]),
        ("/v1/completions", {"prompt": "a"}, lambda order: [order["cache_salt"]]),
        (DRAW, {"prompt": "a"}, lambda order: [prompt.salt for prompt in order.contexts[0]]),
        (DRAW, {"prompt": "a", "think": True}, lambda order: [order.prompt.salt]),
        (DRAW, {"prompt": "a", "model": "mammoth"}, lambda order: [order.prompt.salt, order.guide.salt]),
        (SPEAK, {"input": "a", "voice": "alloy"}, lambda order: [order.prompt.salt]),
    ],
)
def test_all_that_is_cached_has_the_salt_of_its_key(route, body, salts_of):
    families = FAMILIES | {"mammoth": open_family(Checkpoint(MAMMOTH))}
    first, again, other = (set(salts_of(first_order(route, body, families, key))) for key in ("a", "a", "b"))
    assert first == again
    assert all(first)
    assert first.isdisjoint(other)


def with_an_echo(**settings):
    app = scripted_app(**settings)

    @app.websocket("/echo")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    return TestClient(app, base_url="http://localhost")


@pytest.mark.parametrize(("settings", "headers", "status"), [({"api_key": "key"}, {}, 401), ({}, EVIL, 403)])
def test_a_socket_needs_what_a_request_needs(settings, headers, status):
    client = with_an_echo(**settings)
    with pytest.raises(WebSocketDenialResponse) as caught, client.websocket_connect("/echo", headers=dict(headers)):
        pass
    assert caught.value.status_code == status


def test_each_message_of_a_socket_has_the_limit_of_a_body():
    client = with_an_echo(api_key="key", limits={"body_bytes": 10, "pending_bytes": 15})
    with client.websocket_connect("/echo", headers={"authorization": "Bearer key"}) as socket:
        for _ in range(3):
            socket.send_text("x" * 10)
            assert socket.receive_text() == "x" * 10
        socket.send_text("x" * 11)
        with pytest.raises(WebSocketDisconnect) as caught:
            socket.receive_text()
    assert caught.value.code == 1009


def test_a_folder_that_another_user_could_have_planted_is_not_used(tmp_path):
    assert private_folder(tmp_path).stat().st_mode & 0o777 == 0o700
    (tmp_path / f"baton-{os.getuid()}").chmod(0o777)
    with pytest.raises(StartError, match="open to another user"):
        private_folder(tmp_path)
