import json
import subprocess
import sys

import pytest


def bench(*arguments):
    return subprocess.run([sys.executable, "-m", "baton", "bench", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model", "task", "fields"),
    [("chat", "chat", {"max_tokens": 4}), ("bagel", "draw", {"size": "32x32"}), ("voxtral", "speak", {})],
)
def test_a_running_server_is_loaded_with_its_models_own_task(server, model, task, fields):
    options = ["--model", model, "--concurrency", "2", "--requests", "3", "--fields", json.dumps(fields), "--json"]
    outcome = json.loads(bench("--url", f"{server.url}/v1", *options).stdout)
    assert (outcome["task"], outcome["answered"], outcome["errors"]) == (task, 3, [])
    assert 0 < outcome["first_p50"] < outcome["latency_p50"] <= outcome["latency_p99"]
    assert outcome["output_tokens_per_second"] > outcome["requests_per_second"] > 0


def test_a_load_that_is_refused_says_why(server):
    assert "There is no model called 'other'" in bench("--url", server.url, "--model", "other").stderr
