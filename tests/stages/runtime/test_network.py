import os

import pytest

from baton.stages.runtime import environment as network


@pytest.fixture
def environment(monkeypatch, tmp_path):
    for port, state in {"mlx5_0/ports/1": "4: ACTIVE", "mlx5_1/ports/1": "1: DOWN"}.items():
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(state)
    monkeypatch.setattr(network, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(network, "RDMA_ACCESS", tmp_path / "given")
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(("is_given", "devices"), [(False, "lo"), (True, "mlx5_0:1,lo")])
def test_ucx_gets_the_device_of_the_nodes_address_and_the_rdma_ports_that_can_be_used(environment, is_given, devices):
    if is_given:
        network.RDMA_ACCESS.mkdir()
    network.choose_network_devices("127.0.0.1")
    assert environment["UCX_NET_DEVICES"] == devices


def test_the_operators_choice_stays(environment):
    environment["UCX_NET_DEVICES"] = "ib0"
    network.choose_network_devices("127.0.0.1")
    assert environment["UCX_NET_DEVICES"] == "ib0"
