import pytest

from baton.config import Config
from baton.placement.assignment import shared_bytes
from baton.placement.machine import GB, Machine
from baton.placement.plan import find_models, on_machine
from baton.stages.runtime.spec import USABLE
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
            tenants = [(stage, seat) for stage in stages for seat in stage.seats if gpu.id in seat.gpus]
            shared = shared_bytes([stage for stage, seat in tenants if seat.shares_weights])
            assert sum(seat.share for _, seat in tenants) + shared / USABLE / gpu.memory <= 1 + 1e-9
            for stage, seat in () if by_force else tenants:
                own = stage.private_bytes if seat.shares_weights else stage.budget.total
                assert round(seat.share * USABLE * gpu.memory) >= own
        return stages

    return place
