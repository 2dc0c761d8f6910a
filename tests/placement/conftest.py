import pytest

from baton.config import Config
from baton.launch.models import find_models
from baton.placement.assignment import USABLE, shared_bytes
from baton.placement.machine import Machine
from baton.placement.plan import on_machine
from baton.stages.memory import GB
from tests.support.servers import BAGEL


@pytest.fixture
def placed(published, tmp_path):
    """Plans models for a described machine, and gives their stages. What the planner says goes to `placed.said`."""

    def place(
        gpus, *names, has_bfloat16=False, memory=24, device="auto", by_force=False, alter=lambda one: one, **model
    ):
        sources = {name: one.folder for name, one in published.items()} | {"miniature": BAGEL}
        models = [{"name": name, "source": str(sources[name]), **model} for name in names]
        config = Config(models=models, device=device, check=not by_force)
        machine = alter(Machine((), 8, int(memory * GB), has_bfloat16).with_gpus(gpus))
        place.said = []
        planned = on_machine(find_models(config, tmp_path, None), config, machine, place.said.append)
        stages = [stage for one in planned for stage in one.stages]
        for gpu in machine.gpus:
            tenants = [(stage, slot) for stage in stages for slot in stage.slots if gpu.id in slot.gpus]
            shared = shared_bytes([stage for stage, slot in tenants if slot.shares_weights])
            assert sum(slot.share for _, slot in tenants) + shared / USABLE / gpu.memory <= 1 + 1e-9
            for stage, slot in () if by_force else tenants:
                own = stage.private_bytes if slot.shares_weights else stage.budget.total
                assert round(slot.share * USABLE * gpu.memory) >= own
        return stages

    return place
