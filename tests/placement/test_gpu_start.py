"""What a CPU can show of a start on a GPU: the plan, the checks and vLLM's choices, all on a mocked NVML."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from baton.config import Config
from baton.errors import StartError
from baton.launch import serve
from baton.placement.assignment import USABLE, need_of
from baton.placement.machine import CARDS, Machine
from baton.stages.memory import GB
from baton.stages.runtime import gpus
from baton.stages.runtime.environment import ALLOCATOR_SETTINGS, environment
from tests.support.gpus import COMMON_CARDS, mock_nvml
from tests.support.meta import stage_spec
from tests.support.servers import BAGEL, MINICPM


def here(_):
    return Machine.here()


@pytest.mark.parametrize("card", COMMON_CARDS)
def test_an_engine_beside_others_is_told_its_cache_and_all_stay_within_the_card(placed, monkeypatch, card):
    mock_nvml(monkeypatch, pynvml, card)
    ar, diffusion = placed("0", "bagel", alter=here, quantization="fp8" if card == "rtx4090" else None)
    cache = ar.slots[0].memory_options["kv_cache_memory_bytes"]
    usable = USABLE * (CARDS[card].mebibytes << 20)
    assert cache > ar.budget.kv
    assert usable - 4.01 * GB < need_of([ar, diffusion]) - ar.budget.kv + cache < usable


@pytest.mark.parametrize("card", COMMON_CARDS)
def test_an_engine_alone_measures_and_leaves_room_for_its_context(placed, monkeypatch, card):
    mock_nvml(monkeypatch, pynvml, card)
    [[slot]] = [stage.slots for stage in placed("0", "minicpm", alter=here)]
    assert list(slot.memory_options) == ["gpu_memory_utilization"]
    assert 0.5 < (USABLE - slot.memory_options["gpu_memory_utilization"]) * CARDS[card].mebibytes / 1024 < 1


def test_a_share_that_the_user_has_set_becomes_the_size_of_the_cache(placed):
    ar, _ = placed("80", "bagel", stages={"ar": {"engine": {"gpu_memory_utilization": 0.5}}})
    assert ar.budget.total - ar.budget.kv + ar.slots[0].memory_options["kv_cache_memory_bytes"] == 40 * GB


def test_vllm_takes_no_back_end_that_needs_cudas_compiler_and_as_many_sequences_as_were_planned(published, tmp_path):
    models = [f"{name}={checkpoint.folder}" for name, checkpoint in published.items()]
    command = [sys.executable, "-m", "tests.placement.on_mocked_gpus", tmp_path, *models]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cards = json.loads(done.stdout.splitlines()[-1])
    assert list(cards) == list(COMMON_CARDS)
    for card, found in cards.items():
        assert found["bagel"]["ours"] == "TritonAttentionBackend"
        assert not [name for name, one in found.items() if "FlashInfer" in one["ours"] + one["left"]]
        assert "FlashInfer" in found["mammoth" if card == "b200" else "bagel"]["stock"]
        assert [one["sequences"] for one in found.values()] == [256, 256, 128, 128]


def test_a_machine_with_all_that_is_needed_passes(monkeypatch, tmp_path):
    mock_nvml(monkeypatch, pynvml, "a100")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    assert gpus.check_gpu_tools() is None


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: mock_nvml(patch, pynvml, "a100", cuda=12080), "install version 580 or newer"),
        (lambda patch: patch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda _: (7, 0)), "GPU is too old"),
        (lambda patch: patch.setenv("CC", "no-such-compiler"), "install gcc"),
        (lambda patch: (patch.delenv("CC"), patch.setenv("PATH", "")), "install gcc"),
        (lambda patch: patch.setattr("sysconfig.get_path", lambda *_: "/nowhere"), r"install python3\.\d+-dev"),
    ],
)
def test_what_a_machine_lacks_is_named_with_what_to_do(monkeypatch, spoil, reason):
    mock_nvml(monkeypatch, pynvml, "a100")
    monkeypatch.setenv("CC", sys.executable)
    spoil(monkeypatch)
    with pytest.raises(StartError, match=reason):
        gpus.check_gpu_tools()


def test_the_server_looks_at_the_driver_before_it_starts_anything(monkeypatch):
    mock_nvml(monkeypatch, pynvml, "l40s", cuda=12080)
    for name in ("prepare_environment", "start_telemetry", "_configure_logs", "on_stop_signals"):
        monkeypatch.setattr(serve, name, lambda *_, **__: None)
    monkeypatch.setattr(serve, "owning_descendants", nullcontext)
    monkeypatch.setattr(serve, "ray_cluster", pytest.fail)
    with pytest.raises(StartError, match="driver is too old"):
        serve.launch(Config(models=[{"source": str(BAGEL)}], port=0), print)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 1.02 GiB. GPU 0 has a total", "--quantization int8"),
        ("RuntimeError: Weights could not be shared on the GPU: CUDA_ERROR_OUT_OF_MEMORY", "--quantization int8"),
        ("RuntimeError: Weights could not be shared on the GPU: CUDA_ERROR_NOT_SUPPORTED", "share_weights: false"),
        ("Free memory on device cuda:0 (3.1/23.5 GiB) on startup is less than desired", "Other programs"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12080).", "580"),
        ("CUDA error: no kernel image is available for execution on the device", "--device cpu"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "--compute-mode"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable", "install gcc"),
        ("Selected backend FLASHINFER is not valid. Reason: ['it needs nvcc and ninja on the path']", "leave out"),
        ("No valid attention backend found. Reasons: {FLASHINFER: [it needs nvcc and ninja]}", "another --dtype"),
        ("The checkpoint lacks the tensor llm2vae.weight", "The checkpoint lacks the tensor llm2vae.weight"),
    ],
)
def test_a_failed_start_is_one_sentence(message, advice):
    sentence = gpus.explain_gpu_failure(message)
    assert advice in sentence
    assert ". " not in sentence


@pytest.mark.parametrize("name", ALLOCATOR_SETTINGS)
@pytest.mark.parametrize("stage", ["ar", "diffusion"])
def test_segments_do_not_expand_in_a_stage_that_hands_over_and_other_settings_stay(monkeypatch, name, stage):
    monkeypatch.setenv(name, "max_split_size_mb:64,expandable_segments: True")
    spec = replace(stage_spec(BAGEL, stage), device="cuda")
    assert environment(spec)[name] == "max_split_size_mb:64,expandable_segments: False"
    assert name not in environment(replace(stage_spec(MINICPM), device="cuda"))


def test_ucx_forgets_a_dead_peers_memory(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert environment(replace(stage_spec(BAGEL), device="cuda"))["UCX_CUDA_IPC_CACHE"] == "n"


def test_compiled_code_is_kept_outside_the_folder_that_goes_with_the_server(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "TMPDIR": "/of/the/server"})
    assert environment(stage_spec(BAGEL))["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / ".cache/baton/inductor")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "/the/users"
    assert environment(stage_spec(BAGEL))["TORCHINDUCTOR_CACHE_DIR"] == "/the/users"
