"""The holder of shared weights, and what replicas borrow from it."""

import os
import socket
import subprocess
import sys
import threading
import uuid
from dataclasses import replace
from subprocess import PIPE

import pytest
import torch

from baton.errors import StartError
from baton.models.weights import read_tensors
from baton.stages.runtime.weights import borrowing, holder, lease
from baton.stages.runtime.weights.blocks import HostBlock
from tests.support.meta import stage_spec
from tests.support.servers import BAGEL, MAMMOTH, VOXTRAL


@pytest.fixture
def holders(monkeypatch):
    """Runs holders in threads, in the place of processes that would outlive the test."""
    threads = []

    def start(listener):
        threads.append(threading.Thread(target=holder.hold, args=(listener.dup(),), daemon=True))
        threads[-1].start()

    monkeypatch.setattr(lease, "start_holder", start)
    return threads


@pytest.fixture
def address():
    return f"baton-test-{uuid.uuid4().hex}"


def test_a_block_that_one_gives_is_the_same_memory_for_another(holders, address):
    first, second, block = lease.Lease(address), lease.Lease(address), HostBlock(8, None)
    assert second.take("block") is None
    first.give("block", block.descriptor)
    block.bytes_at(0, 8).fill_(7)
    assert HostBlock(8, second.take("block")).bytes_at(4, 4).tolist() == [7] * 4
    assert (second.take("another"), len(holders)) == (None, 1)


def test_a_holder_waits_for_a_replacement_and_then_ends(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        thread = threading.Thread(target=holder.hold, args=(listener, 0.1), daemon=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as replica:
            replica.connect(f"\0{address}")
            thread.start()
            thread.join(0.5)
            assert thread.is_alive()
        thread.join(30)
        assert not thread.is_alive()


AS_ANOTHER_USER = r"""
import os, socket, sys
os.setuid(65534)
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f"\0{sys.argv[1]}")
listener.listen()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_a_socket_that_another_user_listens_on_is_not_trusted(address):
    with subprocess.Popen([sys.executable, "-c", AS_ANOTHER_USER, address], stdin=PIPE, stdout=PIPE) as other:
        other.stdout.readline()
        with pytest.raises(StartError, match="Another user"):
            lease.Lease(address)


@pytest.mark.parametrize(
    ("folder", "stage", "quantization"),
    [
        (BAGEL, "diffusion", None),
        (BAGEL, "diffusion", "int8"),
        (MAMMOTH, "diffusion", "fp8"),
        (VOXTRAL, "acoustic", None),
    ],
)
def test_a_second_replica_reads_nothing_and_has_what_an_unshared_one_has(
    holders, address, monkeypatch, folder, stage, quantization
):
    spec = stage_spec(folder, stage, quantization)
    family, read = spec.open_family(), []
    monkeypatch.setattr(borrowing, "read_tensors", lambda one, names: read.extend(names) or read_tensors(one, names))
    alone, first = (borrowing.load_network(replace(spec, holder=one), family) for one in (None, address))
    assert sorted(read) == sorted(alone.weight_table().slots)
    read.clear()
    second = borrowing.load_network(replace(spec, holder=address), family)
    assert read == []
    for name, tensor in alone.state_dict().items():
        assert torch.equal(second.state_dict()[name].float(), tensor.float()), name
        first.state_dict()[name].zero_()
        assert not second.state_dict()[name].float().any(), name


def test_a_load_that_fails_leaves_no_half_filled_block_for_the_next(holders, address, monkeypatch):
    spec = stage_spec(BAGEL, "diffusion")
    family = spec.open_family()
    with monkeypatch.context() as patch:
        patch.setattr(borrowing, "read_tensors", lambda one, names: list(read_tensors(one, names))[:-1])
        with pytest.raises(StartError, match="did not supply"):
            borrowing.load_network(replace(spec, holder=address), family)
    alone, shared = (borrowing.load_network(replace(spec, holder=one), family) for one in (None, address))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict(), atol=0, rtol=0)


def test_a_model_that_gains_a_tensor_as_it_loads_is_not_lent_without_it(holders, address):
    model = torch.nn.Linear(4, 4, bias=False)
    borrower = borrowing.Borrower(model, lease.Lease(address), torch.device("cpu"))
    for _ in range(2):  # so the first gave no block
        model.bias = None
        with pytest.raises(StartError, match="Loading adds bias"):
            borrower.borrow_all("ar", lambda: setattr(model, "bias", torch.nn.Parameter(torch.ones(4))), None, ())
