import pytest

from baton.config import Config
from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.registry import open_family
from baton.stages.placement import Machine, place
from tests.support.servers import BAGEL


def placed(gpus=0, has_bfloat16=False, device="auto", **stages):
    config = Config(models=[{"source": "bagel", "stages": stages}], device=device)
    return place(config, [open_family(Checkpoint(BAGEL))], Machine(gpus, 8, has_bfloat16))


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, ("cpu", "float32")),
        ({"has_bfloat16": True}, ("cpu", "bfloat16")),
        ({"gpus": 1}, ("cuda", "bfloat16")),
        ({"gpus": 1, "device": "cpu"}, ("cpu", "float32")),
    ],
)
def test_auto_looks_at_the_machine(machine, expected):
    assert {(stage.spec.device, stage.spec.dtype) for stage in placed(**machine)} == {expected}


@pytest.mark.parametrize(
    ("gpus", "stages", "shares"),
    [
        (1, {}, [0.5, 0.5]),
        (4, {"diffusion": {"replicas": 3}}, [1, 1]),
        (3, {"ar": {"engine": {"tensor_parallel_size": 2}}, "diffusion": {"replicas": 3}}, [2, 0.33]),
    ],
)
def test_gpus_are_shared_only_when_they_are_too_few(gpus, stages, shares):
    assert [stage.gpus for stage in placed(gpus, **stages)] == shares


def test_too_few_gpus_stop_the_start():
    with pytest.raises(StartError, match="no GPU"):
        placed(device="cuda")
    with pytest.raises(StartError, match="need 3 GPUs"):
        placed(2, ar={"engine": {"tensor_parallel_size": 2}})


def test_a_small_model_decodes_on_one_thread_and_denoises_on_all():
    assert [stage.spec.threads for stage in placed(diffusion={"replicas": 2})] == [1, 4]
