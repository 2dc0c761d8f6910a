"""A server heals, or takes a new configuration, while it serves. The tests share one, and the last stops it."""

import errno
import json
import resource
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.recovery.troubles import FAULTS, FEW_FILES, fragile_checkpoint, with_small_disk
from tests.support.cases import events_of
from tests.support.chat import stream_beside, text, user
from tests.support.gateways import CHAT, DRAW, SPEAK
from tests.support.servers import BAGEL, EXACT, SMOLLM, Server, controller_of, engine_of, is_gone, pause, start

pytestmark = pytest.mark.slow

STORY = {"model": "chat", "messages": [user("Tell me a long story about the sea.")], "max_tokens": 90, "temperature": 0}
WORDS = {"type": "array", "items": {"enum": ["sea", "ship", "gull"]}, "minItems": 14, "maxItems": 14}
SCHEMA = {"type": "object", "properties": {"words": WORDS}, "required": ["words"], "additionalProperties": False}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    shutil.copytree(BAGEL, folder / "mismatched")
    config = json.loads((BAGEL / "config.json").read_text())
    (folder / "mismatched" / "config.json").write_text(json.dumps(config | {"is_mismatched": True}))
    models = [
        {"name": "chat", "source": SMOLLM},
        {"name": "mismatched", "source": str(folder / "mismatched")},
        {"name": "fragile", "source": fragile_checkpoint(folder / "fragile")},
    ]
    return {"models": models, "api_keys": ["first"], "drain_seconds": 3}


@pytest.fixture(scope="module")
def troubled(settings, tmp_path_factory):
    """A server with few files, a small disk and faulty models. Its `file` is its configuration."""
    file = tmp_path_factory.mktemp("file") / "baton.yaml"
    file.write_text(yaml.safe_dump(settings))
    wrapper = [*with_small_disk("200m"), *FEW_FILES]
    with start("--config", file, *EXACT, wrapper=wrapper, PYTHONPATH=str(FAULTS)) as process:
        server = Server(process, "first")
        server.file, server.has_small_disk = file, wrapper != FEW_FILES
        yield server


def pids(server, model=None):
    return [row["pid"] for row in server.replicas(model)]


def speak(server, words, model="fragile"):
    return server.http.post(SPEAK, json={"model": model, "input": words, "response_format": "wav"})


def test_no_replica_stops_and_no_request_fails_when_the_controller_is_killed(troubled):
    before, controller = pids(troubled), controller_of(troubled)
    with stream_beside(troubled, "chat"):
        controller.kill()
        troubled.wait_until(lambda: is_gone(controller))
    # Only a controller that has recovered can replace a replica.
    troubled.processes("fragile", "acoustic")[0].kill()
    assert speak(troubled, "again").status_code == 200
    assert text(troubled, "chat", "Hi", max_tokens=2)
    assert pids(troubled)[:-1] == before[:-1]


def test_idle_connections_beyond_the_limit_on_files_are_dropped_while_it_serves(troubled):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = httpx.URL(troubled.url).host, httpx.URL(troubled.url).port
    with stream_beside(troubled, "chat"), ExitStack() as stack:
        for index in range(2000):
            last = stack.enter_context(socket.create_connection(address, timeout=60))
            if index % 200 == 0:
                assert httpx.get(f"{troubled.url}/health").status_code == 200
        last.sendall(b"GET /health HT")
        assert last.recv(1) == b""


def test_all_goes_on_after_the_machine_was_paused(troubled):
    before = pids(troubled)
    with stream_beside(troubled, "chat"):
        pause(troubled, 16)
    assert pids(troubled) == before


def assembled(events):
    """All that a client makes of a stream."""
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice.get("delta", {"content": choice.get("text")}) for choice in choices]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
    return {
        "text": "".join(delta.get("content") or "" for delta in deltas),
        "arguments": "".join(call["function"].get("arguments") or "" for call in calls),
        "openings": [sum("role" in delta for delta in deltas), sum(bool(call.get("id")) for call in calls)],
        "tokens": [one["token"] for choice in choices for one in (choice.get("logprobs") or {}).get("content", ())],
        "ends": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": [events[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")],
        "identities": len({(event["id"], event["created"]) for event in events}),
    }


def test_streams_of_every_kind_go_on_from_their_last_token_on_the_next_replica(troubled):
    story = troubled.http.post(CHAT, json=STORY).json()["choices"][0]["message"]["content"]
    tool = {"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}
    kinds = [
        {"logprobs": True},
        {"stop": story[12:250]},  # so the seam lies inside the stop string
        {"temperature": 1, "seed": 3, "frequency_penalty": 1, "min_tokens": 80},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}},
        {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "pick"}}},
        {"prompt": "Once upon a time", "ignore_eos": True},
    ]
    for fields in kinds[3:5]:  # so that their grammars are compiled, and all the streams begin together
        troubled.http.post(CHAT, json=STORY | fields | {"max_tokens": 1})

    def stream(fields, begun):
        body = STORY | fields | {"stream": True, "stream_options": {"include_usage": True}}
        with troubled.http.stream("POST", "/v1/completions" if "prompt" in fields else CHAT, json=body) as reply:
            pieces = reply.iter_text()
            opening = next(pieces) + next(pieces)
            begun.wait(120)
            return assembled(events_of((opening + "".join(pieces)).removesuffix("data: [DONE]\n\n")))

    with ThreadPoolExecutor(len(kinds)) as pool:
        expected = list(pool.map(stream, kinds, [threading.Barrier(len(kinds))] * len(kinds)))
        engine = engine_of(troubled.processes("chat", "ar")[0])
        resumed = list(pool.map(stream, kinds, [threading.Barrier(len(kinds), engine.kill)] * len(kinds)))
    assert resumed == expected
    assert sum(troubled.metric("baton_retries_total", model="chat")) == len(kinds)
    assert troubled.counters("chat")["generated_tokens"] < sum(one["usage"][1] for one in expected)


def test_a_request_that_kills_its_replica_fails_alone(troubled):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda words: speak(troubled, words), ["a a a die", *["a " * 20] * 3]))
    assert [answer.status_code for answer in answers] == [503, 200, 200, 200]


def test_a_synthesiser_that_hangs_is_replaced(troubled):
    assert speak(troubled, "well").status_code == 200
    [replica] = troubled.processes("fragile", "acoustic")
    with troubled.http.stream("POST", SPEAK, json={"model": "fragile", "input": "a hang", "response_format": "pcm"}):
        troubled.wait_until(lambda: troubled.http.get("/health").status_code == 503, seconds=30)
    assert speak(troubled, "well").status_code == 200
    assert is_gone(replica)


def test_an_export_that_can_never_succeed_is_tried_once_and_its_cause_is_told_and_logged(troubled):
    with troubled.counting("mismatched") as done:
        answer = troubled.http.post(DRAW, json={"prompt": "a"})
    assert (answer.status_code, answer.json()["error"]["code"], done["failed_exports"]) == (500, "transfer_refused", 1)
    assert "but the destination takes" in answer.text
    assert any(answer.headers["x-request-id"] in line and "destination" in line for line in troubled.process.lines)


def test_a_full_temporary_folder_is_named(troubled):
    if not troubled.has_small_disk:
        pytest.skip("needs the right to mount a file system")
    filler = Path(f"/proc/{troubled.process.process.pid}/root/mnt/filler")
    with pytest.raises(OSError, match=str(errno.ENOSPC)):
        filler.write_bytes(bytes(200 << 20))
    try:
        answer = troubled.http.post(CHAT, content=b" " * (20 << 20))
        assert text(troubled, "chat", "Hi", max_tokens=2)
    finally:
        filler.unlink()
    assert (answer.status_code, "temporary folder /mnt is full" in answer.text) == (503, True)


def reload(server, settings):
    """The line with which the server ends the reload."""
    server.file.write_text(settings if isinstance(settings, str) else yaml.safe_dump(settings))
    lines, known = server.process.lines, len(server.process.lines)
    server.process.process.send_signal(signal.SIGHUP)
    server.wait_until(lambda: any(line.startswith("The ") for line in lines[known:]))
    return next(line for line in lines[known:] if line.startswith("The "))


def test_a_file_that_is_wrong_or_does_not_fit_changes_nothing(troubled, settings, published, tmp_path):
    def with_model(**model):
        return settings | {"api_keys": ["other"], "models": [*settings["models"], {"name": "new"} | model]}

    before = pids(troubled)
    for wrong, cause in [
        ("api_keys: [sesame", "Cannot read"),
        ("", "is empty"),
        (settings | {"api_keys": [{"sesame": {"weight": 2}}]}, "api_keys.0: not a known option"),
        (
            settings | {"models": [*settings["models"][:2], {"name": "fragile", "source": "./typo", "optional": True}]},
            "typo",
        ),
        (settings | {"modles": []}, "did you mean models"),
        (settings | {"cors_origins": ["*"]}, "cors_origins changes only with a restart"),
        (settings | {"api_keys": []}, "would open the server to everyone"),
        (with_model(source="./nowhere"), "is not a folder"),
        (with_model(source=str(published["bagel"].folder)), "do not fit"),
        (with_model(source=fragile_checkpoint(tmp_path / "new", cannot_start=True)), "as it was told"),
    ]:
        line = reload(troubled, wrong)
        assert (line.startswith("The configuration is unchanged"), cause in line) == (True, True), line
        assert pids(troubled) == before
    assert "sesame" not in "".join(troubled.process.lines)


def test_models_and_keys_are_added_changed_and_removed_while_the_others_serve(troubled, settings, tmp_path):
    chat, _, fragile = settings["models"]
    models = [
        {"name": "new", "source": fragile_checkpoint(tmp_path / "new")},
        chat | {"aliases": {"brief": {"max_tokens": 1}}},
        fragile | {"stages": {"acoustic": {"replicas": 2}}},
    ]
    staying, going = pids(troubled, "chat"), troubled.processes("mismatched", None)
    with ThreadPoolExecutor(1) as pool, stream_beside(troubled, "chat"):
        under_way = pool.submit(speak, troubled, "a " * 40)
        troubled.wait_until(lambda: troubled.replicas("fragile")[0]["running"])
        line = reload(troubled, settings | {"models": models, "api_keys": ["first", "second"]})
    assert (line, under_way.result().status_code) == ("The new configuration applies, with new, chat, fragile\n", 200)
    assert [model.id for model in troubled.client.models.list()] == ["new", "chat", "brief", "fragile"]
    assert (pids(troubled, "chat"), len(pids(troubled, "fragile"))) == (staying, 2)
    assert [speak(Server(troubled.process, "second"), "a", model).status_code for model in ("new", "fragile")] == [
        200
    ] * 2
    troubled.wait_until(lambda: all(map(is_gone, going)))
    reload(troubled, settings | {"models": models})
    assert speak(Server(troubled.process, "second"), "a").status_code == 401


def test_requests_that_outlast_the_drain_are_told_so(troubled):
    def ask(stream):
        return troubled.http.post(CHAT, json=STORY | {"max_tokens": 8000, "ignore_eos": True, "stream": stream})

    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(ask, [False, True])
        troubled.wait_until(lambda: troubled.replicas("chat")[0]["running"] == 2)
        time.sleep(0.5)
        troubled.process.process.terminate()
        whole, streamed = answers
    assert (whole.status_code, whole.json()["error"]["code"]) == (503, "shutting_down")
    assert events_of(streamed.text)[-1] == whole.json()
    assert troubled.process.wait(60) == 0
