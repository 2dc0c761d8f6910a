"""Baton as a package, away from this checkout. Its dependencies are those of the tests' own environment."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import psutil
import pytest

from recipes.shapes.judge import see
from recipes.shapes.lessons import Wish
from tests.support.cases import open_image
from tests.support.servers import ENVIRONMENT, Server, start, write_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
MORSE = ROOT / "examples" / "baton-morse"
BEEPS = ROOT / "tests" / "stages" / "baton-beeps"


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "site"


def install(site, *packages):
    run(
        UV,
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--link-mode",
        "copy",
        "--target",
        site,
        *packages,
    )
    return {"PYTHONPATH": str(site)}


def assert_draws_from(site, server):
    drawn = server.client.images.generate(prompt="a red circle", extra_body={"seed": 1})
    assert see(open_image(drawn.data[0].b64_json)) == Wish("circle", "red")
    assert "Baton" in server.http.get("/").text
    (site / "baton/server/playground/main.js").write_text("the installed copy")
    assert server.http.get("/static/main.js").text == "the installed copy"


def test_from_a_wheel_without_the_hub_the_rest_still_starts(site, tmp_path):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    environment = install(site, *tmp_path.glob("*.whl"))
    with start(**environment, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1") as process:
        server = Server(process)
        assert_draws_from(site, server)
        assert server.http.get("/health").status_code == 200
    said = "".join(process.lines)
    assert "chat is left out: HuggingFaceTB/SmolVLM-256M-Instruct" in said
    assert "speech is left out: rhasspy/piper-voices" in said


def test_from_a_git_url_beside_a_family_of_another_package(site, tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "baton", repository / "baton")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    for command in ("init", "add --all", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        run("git", "-C", repository, *command.split())
    with start(
        "shapes", f"morse={MORSE / 'checkpoint'}", **install(site, f"git+{repository.as_uri()}", MORSE)
    ) as process:
        engine = until(
            process, lambda: next(filter(is_engine, psutil.Process(process.process.pid).children(True)), None)
        )
        engine.suspend()
        until(process, lambda: "  # speak\n" in process.lines)
        [url] = [line.split()[4].rstrip("/") for line in process.lines if "The playground is on" in line]
        early = Server(SimpleNamespace(url=url))
        sound = early.client.audio.speech.create(model="morse", voice="low", input="sos", response_format="pcm")
        with pytest.raises(openai.InternalServerError, match="still starting"):
            early.client.images.generate(prompt="a red circle")
        assert [early.http.get(f"/health{query}").status_code for query in ("", "?model=morse")] == [503, 200]
        engine.resume()
        assert_draws_from(site, Server(process))
    beats = np.frombuffer(sound.content, "<i2").reshape(-1, 1200).any(1)
    assert "".join(".#"[int(beat)] for beat in beats) == "#.#.#...###.###.###...#.#.#......."


def test_another_package_adds_a_kind_of_stage_with_a_section_of_its_own(site, tmp_path):
    environment = install(site, BEEPS)

    def configured(**section):
        model = {"name": "beeps", "source": str(BEEPS / "checkpoint"), "stages": {"oscillator": section}}
        return "--config", write_config(tmp_path, **model)

    def check(*arguments):
        command = [sys.executable, "-m", "baton", "check", *arguments]
        return subprocess.run(command, env=ENVIRONMENT | environment, capture_output=True, text=True)

    assert (
        "models.0.stages.oscillator.pich: not a known option; did you mean pitch?" in check(*configured(pich=1)).stderr
    )
    assert re.search(r"oscillator \(cpu, float32\) +0.00 +0.00 +0.25 ", check(*configured()).stdout)
    with start(*configured(pitch=1000), "--replicas", "oscillator=2", **environment) as process:
        server = Server(process)
        sound = server.client.audio.speech.create(model="beeps", voice="beep", input="a b c", response_format="pcm")
        assert [(row["stage"], row["state"]) for row in server.replicas()] == [("oscillator", "ready")] * 2
        assert sum(server.metric("baton_beeps_total", stage="oscillator")) == 3
    samples = np.frombuffer(sound.content, "<i2")
    assert len(samples) == 3 * 2400
    assert np.fft.rfftfreq(len(samples), 1 / 24000)[abs(np.fft.rfft(samples)).argmax()] == pytest.approx(1000)


def is_engine(process):
    try:
        return process.name() == "VLLM::EngineCore"
    except psutil.NoSuchProcess:
        return False


def until(process, condition):
    while not (result := condition()):
        assert process.process.poll() is None, process.lines
        time.sleep(0.1)
    return result
