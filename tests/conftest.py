import os
import shutil
from importlib import import_module

import pytest
from hypothesis import settings

from baton.models.checkpoint import Checkpoint
from tests.support.servers import BAGEL, MAMMOTH, MINICPM, SMOLLM, VOXTRAL, running

# Tests that import vLLM in this process get Baton's CPU platform. Servers start from the environment as it was.
os.environ.update(BATON_ENGINE_DEVICE="cpu", TRITON_INTERPRET="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")

SERVERS = {
    "server",
    "keyed",
    "defaults",
    "configured",
    "tight",
    "single",
    "pairs",
    "cluster",
    "sharing",
    "quantised",
    "troubled",
    "drawing",
    "speaking",
    "encoders",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.support.cases",
    "tests.support.chat",
    "tests.support.fuzz",
    "tests.support.responses",
    "tests.recovery.storm",
    "tests.deployment.tools",
)


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def server():
    """The server that most tests share. `chat` is listed first, and cannot draw."""
    models = {"chat": SMOLLM, "bagel": BAGEL, "voxtral": VOXTRAL, "mammoth": MAMMOTH, "minicpm": MINICPM}
    with running(*(f"{name}={source}" for name, source in models.items())) as started:
        yield started


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Each family's checkpoint at its published sizes. The weights are all holes."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("bagel", "mammoth", "voxtral", "minicpm")}
    for name, folder in folders.items():
        import_module(f"tests.models.{name}.published").write(folder)
    yield {name: Checkpoint(folder) for name, folder in folders.items()}
    for folder in folders.values():
        shutil.rmtree(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs the servers, one at a time: first the tests' own, so that they need not share the memory with
    the common one. Another runs the rest, on the core that a server leaves idle."""
    late = {item.cls or item for item in items if "server" in item.fixturenames}
    items.sort(key=lambda item: (item.cls or item) in late)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("servers" if needs_a_server(item) else "rest"))


def pytest_runtest_setup(item):
    if hasattr(item.config, "workerinput") and not needs_a_server(item):
        os.setpriority(os.PRIO_PROCESS, 0, 19)
        os.environ["OMP_NUM_THREADS"] = "1"
        import_module("torch")._C.set_num_threads(1)


def needs_a_server(item):
    return bool(SERVERS & set(item.fixturenames)) or item.path.stem in (
        "test_serve",
        "test_install",
        "test_node",
        "test_exits",
        "test_run",
    )
