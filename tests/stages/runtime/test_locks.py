import threading
from dataclasses import replace
from pathlib import Path

from baton.stages.kinds import ENGINE
from baton.stages.runtime.locks import claim_slot, turn_to_load
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec

SHARING = ReplicaSpec("model", ENGINE, ENGINE.section(), Path(), "cuda", "bfloat16", 1, gpu_share=0.5)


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


def test_a_replacement_takes_the_slot_that_was_left(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    slots = [GpuSlot((gpu,), 1) for gpu in "012"]
    taken = [claim_slot(SHARING, slots) for _ in slots]
    assert [slot for slot, _ in taken] == slots
    taken[1][1].release()
    assert claim_slot(SHARING, slots)[0] == slots[1]
