import threading
from dataclasses import replace
from pathlib import Path

from baton.config import StagesConfig
from baton.stages.messages import ReplicaSpec
from baton.stages.replica import turn_to_load

SHARING = ReplicaSpec("model", "ar", Path(), StagesConfig(), "cuda", "bfloat16", 0.5, 1)


def test_only_replicas_that_share_a_gpu_load_in_turn(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    loaded = threading.Event()

    def load():
        with turn_to_load(SHARING):
            loaded.set()

    with turn_to_load(SHARING):
        threading.Thread(target=load, daemon=True).start()
        assert not loaded.wait(0.2)
        with turn_to_load(replace(SHARING, gpu_share=1)):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
            with turn_to_load(SHARING):
                assert not loaded.is_set()
    assert loaded.wait(60)
