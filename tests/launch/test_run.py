"""`baton run`."""

import json
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from recipes.shapes.judge import see
from recipes.shapes.lessons import Wish
from tests.support.cases import data_url, noise_png
from tests.support.servers import ENVIRONMENT, PIPER

pytestmark = pytest.mark.slow


def start(model, folder, *flags):
    command = [
        sys.executable,
        "-m",
        "baton",
        "run",
        model,
        f"--input={folder}/in.jsonl",
        f"--output={folder}/out",
        *flags,
    ]
    return subprocess.Popen(command, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def results_in(folder):
    file = folder / "out/results.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_a_batch_that_is_killed_goes_on_where_it_was_and_a_bad_line_stops_no_other(tmp_path):
    edit = {"prompt": "make it green", "images": [data_url(noise_png(1))], "n": 2}
    chat = {"messages": [{"role": "user", "content": "a blue square"}]}
    lines = [
        json.dumps({"custom_id": "../edit", "method": "POST", "url": "/v1/images/edits", "body": edit}),
        "{broken",
        "",
        json.dumps({"custom_id": "wide", "url": "/v1/images/generations", "body": {"prompt": "a", "size": "wide"}}),
        json.dumps({"custom_id": "chat", "url": "/v1/chat/completions", "body": chat}),
        *["a red circle"] * 30,
    ]
    (tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    flags = "--concurrency=4", '--fields={"seed": 1}'
    with start("shapes", tmp_path, *flags) as first:
        while sum(not one["error"] for one in results_in(tmp_path)) < 4:
            assert first.poll() is None, first.stdout.read()
            time.sleep(0.05)
        first.send_signal(signal.SIGKILL)
    earlier = [one for one in results_in(tmp_path) if not one["error"]]
    assert len(earlier) < 30

    with start("shapes", tmp_path, *flags) as second:
        output = second.communicate()[0]
    assert second.returncode == 1
    assert all(words in output for words in ("Line 2: This line is not valid JSON", "Line 4: size:", "32 of 34 lines"))
    results = results_in(tmp_path)
    assert results[: len(earlier)] == earlier
    by_line = {one["line"]: one for one in results}
    assert (len(results), set(by_line)) == (34, set(range(1, 36)) - {3})
    assert (by_line[1]["custom_id"], len(by_line[1]["files"]), by_line[4]["error"]["param"]) == ("../edit", 2, "size")
    assert see(Image.open(tmp_path / "out" / by_line[5]["files"][0])) == Wish("square", "blue")
    assert see(Image.open(tmp_path / "out" / by_line[35]["response"]["body"]["data"][0]["file"])) == Wish(
        "circle", "red"
    )


def test_prompts_are_spoken_into_files_and_a_finished_batch_starts_no_server(tmp_path):
    (tmp_path / "in.jsonl").write_text('Good morning.\n"Good night."\n')
    outputs = [start(PIPER, tmp_path).communicate()[0] for _ in range(2)]
    assert ["Starting" in output for output in outputs] == [True, False]
    assert all("2 of 2 lines" in output for output in outputs)
    sizes = [(tmp_path / "out" / one["files"][0]).stat().st_size for one in results_in(tmp_path)]
    assert (len(list(tmp_path.glob("out/*.mp3"))), min(sizes) > 5000) == (2, True)
