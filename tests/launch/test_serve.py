"""Starting and stopping, as a user at a terminal sees it."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from baton import cli
from baton.cluster.start import LOOPBACK_ONLY
from baton.errors import StartError
from baton.launch.janitor import POLL_SECONDS
from baton.launch.models import find_models
from baton.models.hub.source import fetch_checkpoint
from baton.models.registry import locate_model
from baton.placement.machine import Machine
from baton.placement.plan import on_machine
from baton.stages.memory import GB
from tests.support.cases import noise_png
from tests.support.servers import BAGEL, ENVIRONMENT, PIPER, SMOLLM, Server, altered_copy, is_gone, start


def failure(*arguments):
    """The one message with which a start ends."""
    with start(*arguments) as server:
        with pytest.raises(StartError):
            server.url  # noqa: B018
        assert server.wait() == 1
    *progress, message = server.lines
    assert all(line.startswith(("Starting", "  ")) for line in progress), server.lines
    assert message.startswith("Error: "), server.lines
    return message


def family_of(server):
    process = psutil.Process(server.process.pid)
    return [process, *process.children(recursive=True)]


def folder_of(processes):
    raylet = next(process for process in processes if process.name() == "raylet")
    return Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"]).parent


def test_a_wrong_path_is_named():
    assert "./no/such/folder is not a folder" in failure("./no/such/folder")


def test_a_folder_without_a_checkpoint_is_named(tmp_path):
    assert "no config.json" in failure(tmp_path)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in failure(BAGEL, "--port", port)


@pytest.mark.slow
def test_a_missing_tensor_is_named(tmp_path):
    stage, name = "diffusion", "llm2vae.weight"
    folder = altered_copy(BAGEL, tmp_path / "bagel", "ema.safetensors", lambda tensors: tensors.pop(name))
    assert f"the {stage} stage could not start. The checkpoint lacks the tensor {name}" in failure(folder)


@pytest.mark.slow
def test_a_tensor_missing_from_a_model_of_vllms_own_is_named(tmp_path):
    name = "model.layers.3.mlp.down_proj.weight"
    folder = altered_copy(
        fetch_checkpoint(SMOLLM).folder, tmp_path / "chat", "model.safetensors", lambda all: all.pop(name)
    )
    assert f"lacks a tensor for {name}" in failure(folder)


def test_a_model_that_cannot_fit_is_refused_before_anything_starts(published):
    assert "do not fit" in failure(published["bagel"].folder, "--device", "cpu", "--replicas", "diffusion=99")


def test_a_refusal_gives_the_command_that_would_fit_without_the_key(published, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda: Machine((), 2, 24 * GB, has_bfloat16=True))
    monkeypatch.setattr("baton.launch.serve.launch", plan_only)
    monkeypatch.setattr(sys, "argv", ["baton", "serve", f"my model={published['bagel'].folder}", "--api-key", "sesame"])
    with pytest.raises(SystemExit) as refusal:
        cli.main()
    command = refusal.value.code.splitlines()[-1].removeprefix("In 8 bits it would fit: ")
    assert shlex.split(command) == [*sys.argv[:-1], "$KEY", "--quantization", "int8"]
    monkeypatch.setattr(sys, "argv", shlex.split(command))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main()


def plan_only(config, say, reread):
    on_machine(find_models(config, Path(), say), config, Machine.here(), say)


@pytest.mark.slow
def test_a_download_shows_its_progress_and_a_killed_server_leaves_nothing(tmp_path):
    with start(PIPER, HF_HUB_CACHE=str(tmp_path)) as server:
        assert Server(server).http.post("/v1/audio/speech", json={"input": "Hi."}).status_code == 200
        processes = family_of(server)
        folder = folder_of(processes)
        Server(server).processes(None, "acoustic")[0].suspend()
        time.sleep(POLL_SECONDS)
        server.process.kill()
        Server(server).wait_until(lambda: all(map(is_gone, processes)) and not folder.exists(), seconds=30)
    assert re.search(r"downloaded (\d+) of \1 MB \(100%\)", "".join(server.lines))


def test_a_start_prints_a_line_for_each_stage_and_then_the_url(server):
    first, *others = takewhile(lambda line: line != f"Ready at {server.url}\n", server.process.lines)
    stages = [line for line in others if " ready in " in line]
    assert all(line.startswith("  ") for line in others), others
    assert first == "Starting chat, bagel, voxtral, mammoth, minicpm\n"
    assert sorted(line.split(" ready in")[0].strip() for line in stages) == [
        "bagel: ar",
        "bagel: diffusion",
        "chat: ar",
        "mammoth: ar",
        "mammoth: diffusion",
        "minicpm: ar",
        "voxtral: acoustic",
        "voxtral: ar",
    ]


@pytest.mark.slow
def test_nothing_spins_in_an_idle_server(server):
    server.client.images.generate(prompt="x", size="16x16")
    server.wait_until(server.is_idle)
    processes = family_of(server.process)
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(10)
    assert max(sum(process.cpu_times()[:2]) - used for process, used in zip(processes, before, strict=True)) < 1


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    shared_memory = set(Path("/dev/shm").iterdir())
    with start(BAGEL, "--dtype", "bfloat16", "--api-key", "sesame") as server:
        edit = {"prompt": "x", "image": noise_png(1), "extra_body": {"num_inference_steps": 2}}
        assert Server(server, "sesame").client.images.edit(**edit).data
        assert httpx.get(f"{server.url}/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer other"}):
            assert httpx.get(f"{server.url}/v1/models", headers=headers).status_code == 401
        with Server(server, "sesame").client.images.generate(
            prompt="x", stream=True, extra_body={"num_inference_steps": 200}
        ):
            processes = family_of(server)
            folder = folder_of(processes)
            os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait(60) == 0
    ready, *refusals = server.lines[-3:]
    assert ready.startswith("Ready at"), server.lines
    assert all("401" in line for line in refusals)
    assert not [process for process in processes if process.is_running()]
    assert not folder.exists()
    assert set(Path("/dev/shm").iterdir()) <= shared_memory


@pytest.mark.parametrize("awaited", ["raylet", "VLLM::EngineCore"])
@pytest.mark.slow
def test_sigterm_during_the_start_leaves_no_process(awaited):
    with start(BAGEL) as server:
        while not any(process.is_running() and process.name() == awaited for process in family_of(server)):
            time.sleep(0.1)
        processes = family_of(server)
        server.process.terminate()
        assert server.wait(60) == 0
    assert not [process for process in processes if process.is_running()]
    assert "Traceback" not in "".join(server.lines)


def test_rays_ports_need_its_token(server):
    raylet = next(process for process in family_of(server.process) if process.name() == "raylet")
    address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
    [replica] = server.processes("bagel", "diffusion")
    ports = [
        one.laddr.port
        for one in replica.net_connections()
        if one.status == "LISTEN" and one.laddr.ip in ("::", "0.0.0.0")
    ]
    calls = [(address, "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")]
    for target, method in calls + [(f"127.0.0.1:{port}", "/ray.serve.ASGIService/HandleRequest") for port in ports]:
        with grpc.insecure_channel(target) as channel, pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(method)(b"", timeout=30)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, target


@pytest.mark.slow
def test_a_model_joins_a_running_cluster_keeps_its_name_and_leaves_it_running(server):
    raylet = next(process for process in family_of(server.process) if process.name() == "raylet")
    address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
    token = {name: raylet.environ()[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH")}
    with start(f"guest={PIPER}", "--address", address, **token, **LOOPBACK_ONLY) as process:
        guest = Server(process)
        assert guest.client.audio.speech.create(model="guest", voice="alloy", input="Hi.").content
        replicas = [psutil.Process(replica["pid"]) for replica in guest.replicas()]
        assert set(replicas) <= set(family_of(server.process))
        with start(f"guest={PIPER}", "--address", address, **token, **LOOPBACK_ONLY) as second:
            assert second.wait() == 1
        assert "Another server on this cluster has a model called 'guest'" in second.lines[-1]
        assert guest.client.audio.speech.create(model="guest", voice="alloy", input="Hi.").content
    server.wait_until(lambda: not any(replica.is_running() for replica in replicas))
    assert server.http.get("/health").status_code == 200


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_another_user_can_reach_no_file_of_a_server(server):
    raylet = next(process for process in family_of(server.process) if process.name() == "raylet")
    token = Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"])
    files = [token, *token.parent.glob("ray/session_latest/logs/*.out"), *token.parent.glob("baton-*/*.lock")]
    assert len(files) > 2

    def is_allowed(*command):
        return subprocess.run(command, user=65534, group=65534, extra_groups=[], capture_output=True).returncode == 0

    assert is_allowed("ls", token.parent.parent)
    assert not any(is_allowed("cat", file) for file in files)
    assert not any(is_allowed("touch", folder / "planted") for folder in (token.parent, token.parent / "ray"))


REQUEST_UNDER_STRACE = """
import httpx, os, re, signal, sys, psutil
from openai import OpenAI
from tests.support.servers import BAGEL, start

wrapper = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-e", "signal=none", "-o", sys.argv[1]]
with start(BAGEL, sys.argv[2], "--host", "0.0.0.0", wrapper=wrapper) as server:
    url, [key] = server.url.replace("0.0.0.0", "127.0.0.1"), re.findall("BATON_API_KEY=(.+)", "".join(server.lines))
    client = OpenAI(base_url=f"{url}/v1", api_key=key)
    client.audio.speech.create(model="tts-1", voice="alloy", input="Hi.")
    client.images.generate(prompt="x", extra_body={"think": True, "max_think_tokens": 2})
    assert httpx.get(f"{url}/v1/models").status_code == 401
    psutil.Process(server.process.pid).children()[0].terminate()
    sys.exit(server.wait(120))
"""
# An outward address and a default route, which lead nowhere: a program that looks for them finds them.
NAMESPACE = """
ip link set lo up && ip link add out type veth peer name end && ip address add 192.0.2.2/24 dev out &&
ip link set out up && ip link set end up && ip route add default via 192.0.2.1 && exec "$@"
"""


@pytest.mark.slow
def test_a_start_and_a_request_reach_loopback_alone(tmp_path):
    isolated = ["unshare", "--net", "sh", "-c", NAMESPACE, "sh"]
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace, iproute2 and the right to make a network namespace")
    voice = locate_model(PIPER).download().folder
    command = [*isolated, sys.executable, "-c", REQUEST_UNDER_STRACE, tmp_path / "trace", voice]
    subprocess.run(command, check=True, env=ENVIRONMENT, cwd=Path(__file__).parents[2], timeout=900)
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
