"""Real servers, and what tests ask of them."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from baton.launch.process import ServerProcess
from baton.processes import HOLDER_NAME

REFERENCE = Path(__file__).parents[1] / "reference"
BAGEL = REFERENCE / "bagel" / "checkpoint"
MAMMOTH = REFERENCE / "mammoth_moda2" / "checkpoint"
MINICPM = REFERENCE / "minicpm_v" / "checkpoint"
QWEN_TTS = REFERENCE / "qwen3_tts" / "checkpoint"
VOXTRAL = REFERENCE / "voxtral_tts" / "checkpoint"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium"
ENVIRONMENT = dict(os.environ)
EXACT = ("--dtype", "float32", "--device", "cpu")


class Server:
    def __init__(self, process, api_key="none"):
        self.process, self.url = process, process.url
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=300)
        self.http = httpx.Client(base_url=self.url, timeout=300, headers={"authorization": f"Bearer {api_key}"})

    def replicas(self, model=None, stage=None):
        rows = self.http.get("/status").raise_for_status().json()["replicas"]
        return [row for row in rows if model in (None, row["model"]) and stage in (None, row["stage"])]

    def processes(self, model, stage):
        """Of the replicas that work."""
        return [psutil.Process(row["pid"]) for row in self.replicas(model, stage) if row["pid"]]

    def holders(self):
        """The processes that keep shared weights."""
        children = psutil.Process(self.process.process.pid).children()
        return [child for child in children if not is_gone(child) and child.name() == HOLDER_NAME]

    def metric(self, name, **labels):
        """The value of each series that has these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.replicas()
            time.sleep(min(0.5, 0.05 + (time.monotonic() - deadline + seconds) / 10))

    def is_idle(self):
        return all(
            row["state"] == "ready" and row["running"] == row["queued"] == row["held_blocks"] == 0
            for row in self.replicas()
        )

    def counters(self, model):
        """Summed over the model's replicas, once the server is idle."""
        self.wait_until(self.is_idle)
        return sum((Counter(row["counters"]) for row in self.replicas(model)), Counter())

    @contextmanager
    def counting(self, model):
        """Yields a counter that, after the block, holds what the model's stages did during it."""
        done, before = Counter(), self.counters(model)
        yield done
        done.update(self.counters(model) - before)


def engine_of(actor):
    return next(child for child in actor.children() if "EngineCore" in child.name())


def descendant(server, name):
    """The server's living process whose name begins so, if it has one."""
    for process in psutil.Process(server.process.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(name) and not is_gone(process):
                return process
    return None


def controller_of(server):
    server.wait_until(lambda: descendant(server, "ray::ServeContr"))
    return descendant(server, "ray::ServeContr")


def pause(server, seconds):
    """Stops all of a server's processes for a while, as the pause of a machine does."""
    root = psutil.Process(server.process.process.pid)
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        process.suspend()
    time.sleep(seconds)
    for process in reversed(processes):
        process.resume()


def shared_blocks(process):
    """The inodes of the blocks of weights that a process has open."""
    inodes = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "baton-weights" in os.readlink(link) and "memfd" in os.readlink(link):
                inodes.add(link.stat().st_ino)
    return inodes


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start(*arguments, wrapper=(), **environment):
    return ServerProcess(*map(str, arguments), wrapper=wrapper, env=ENVIRONMENT | environment)


def check(*arguments, **environment):
    command = [sys.executable, "-m", "baton", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | environment)


@contextmanager
def running(*arguments, api_key=None):
    with start(*arguments, *EXACT, **({"BATON_API_KEY": api_key} if api_key else {})) as process:
        yield Server(process, api_key or "none")


@contextmanager
def leaving(server, route, body):
    """Sends a request, and hangs up at the end of the block."""
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", route, json.dumps(body))
        yield


@contextmanager
def flooding(server, count, route, body):
    """Keeps so many requests open, without reading their answers."""
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(leaving(server, route, body))
        yield
    server.wait_until(server.is_idle)


def write_config(folder, *models, **model):
    (folder / "baton.yaml").write_text(yaml.safe_dump({"models": list(models) or [model]}))
    return folder / "baton.yaml"


def altered_copy(checkpoint, folder, file, alter):
    """A copy of a checkpoint, after `alter` has changed the tensors of one of its files."""
    shutil.copytree(checkpoint, folder)
    tensors = load_file(checkpoint / file)
    alter(tensors)
    save_file(tensors, folder / file)
    return folder
