import os
import shutil
from importlib import import_module

import pytest
from hypothesis import settings

from baton.models.checkpoint import Checkpoint
from tests.support.servers import BAGEL, MAMMOTH, MINICPM, SMOLLM, VOXTRAL, running

# Tests that import vLLM in this process get Baton's CPU platform. Servers start from the environment as it was.
os.environ.update(BATON_ENGINE_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.support.cases", "tests.support.chat", "tests.support.fuzz", "tests.recovery.storm"
)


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


def pytest_collection_modifyitems(items):
    """Tests with servers of their own go first, so that those need not share the memory with the common one."""
    late = {item.cls or item for item in items if "server" in item.fixturenames}
    items.sort(key=lambda item: (item.cls or item) in late)
