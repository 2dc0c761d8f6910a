"""Keys, limits and queues hold for the realtime socket. Its stages are scripts here."""

import asyncio
import json
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient, WebSocketDenialResponse

from baton.config import Config
from tests.support.gateways import CHAT, HELLO, scripted_app

KEY = {"authorization": "Bearer key"}
ASK = {"type": "response.create", "response": {"instructions": "Greet.", "output_modalities": ["text"]}}


async def greet(*_, **__):
    yield f"data: {json.dumps({'choices': [{'delta': {'content': 'Hi'}}]})}\n\n"


@contextmanager
def socket_of(client, **options):
    with client.websocket_connect("/v1/realtime?model=minicpm", **options or {"headers": dict(KEY)}) as socket:
        assert socket.receive_json()["type"] == "session.created"
        yield socket


def outcome(socket):
    """The status of a response, or the code of its error."""
    socket.send_json(ASK)
    while (event := socket.receive_json())["type"] != "response.done":
        assert event["type"] != "error", event
    details = event["response"]["status_details"]
    return details["error"]["code"] if details else "completed"


def client_of(script=greet, queue=None, **key):
    return TestClient(scripted_app(script, queue, api_keys=[{"key": "key", **key}]), base_url="http://localhost")


def test_a_browser_sends_its_key_as_a_protocol():
    with socket_of(client_of(), subprotocols=["realtime", "openai-insecure-api-key.key"]) as socket:
        assert (socket.accepted_subprotocol, outcome(socket)) == ("realtime", "completed")
    with (
        pytest.raises(WebSocketDenialResponse) as caught,
        socket_of(client_of(), subprotocols=["openai-insecure-api-key.no"]),
    ):
        pass
    assert caught.value.status_code == 401


def test_an_unknown_model_is_refused_at_the_handshake():
    with (
        pytest.raises(WebSocketDenialResponse) as caught,
        client_of().websocket_connect("/v1/realtime?model=no", headers=dict(KEY)),
    ):
        pass
    assert caught.value.status_code == 404


def test_the_socket_and_each_response_count_against_the_minute():
    with socket_of(client_of(requests_per_minute=3)) as socket:
        assert [outcome(socket) for _ in range(3)] == ["completed", "completed", "rate_limit_exceeded"]


def test_the_socket_is_one_request_under_way():
    with client_of(concurrent_requests=1) as client, socket_of(client) as socket:
        assert outcome(socket) == "completed"
        assert client.post(CHAT, json=HELLO, headers=KEY).status_code == 429


def test_a_key_that_is_withdrawn_gets_no_more_answers():
    with client_of() as client, socket_of(client) as socket:
        client.app.state.gateway.reconfigure(Config(api_key="other"))
        assert outcome(socket) == "invalid_api_key"


def test_a_response_takes_a_place_in_the_queue_and_all_is_given_back():
    async def endless(*_, **__):
        yield await anext(greet())
        await asyncio.Event().wait()

    with client_of(endless, {"requests": 1}) as client:
        with socket_of(client) as first, socket_of(client) as second:
            item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
            first.send_json({"type": "conversation.item.create", "item": item})
            first.send_json({"type": "input_audio_buffer.append", "audio": "AAAA" * 2000})
            first.send_json(ASK)
            while first.receive_json()["type"] != "response.output_text.delta":
                pass
            assert outcome(second) == "overloaded"
        commons = client.app.state.gateway.commons
        assert not any(queue.total for queue in (commons.bytes, *commons.queues.values()))
