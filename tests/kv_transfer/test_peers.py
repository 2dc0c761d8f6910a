"""Either end of a transfer outlives the other, whenever that one dies or freezes."""

import multiprocessing
import os
import queue
import signal
import time
from contextlib import ExitStack

import pytest
import torch

from baton.kv_transfer.layout import PagedCache
from baton.kv_transfer.messages import Write
from baton.kv_transfer.pool import PagePool
from baton.kv_transfer.sender import Sender

PAGES, SHAPE = 256, (8, 4, 128)  # 64 MB, so that nearly all of a producer's time is in mid-write
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "nixl._api"])


def consume(pipe):
    pool = PagePool(2 * PAGES, SHAPE, torch.float32, torch.device("cpu"))
    with pool.receiving():
        pipe.send([pool.destination(range(start, start + PAGES)) for start in (0, PAGES)])
        while pipe.recv():
            pipe.send([sorted({half.min().item(), half.max().item()}) for half in pool._rows.chunk(2)])


def produce(pipe):
    """Writes again and again until one fails, or once; and tells of the first and of the last."""
    cache = torch.empty(SHAPE[0], PAGES, 16, *SHAPE[1:])
    sender, ended = Sender(PagedCache(list(cache.transpose(2, 3)), 16)), queue.SimpleQueue()

    def write(destination):
        sender.send(range(PAGES)[::-1], Write("write", 0, destination), ended.put)
        return ended.get()

    while True:
        destination, value, repeats = pipe.recv()
        cache.fill_(value)
        pipe.send(error := write(destination))
        while repeats and not error and not pipe.poll():
            if error := write(destination):
                pipe.send(error)


def enter(transport, role, pipe):
    os.environ.update(UCX_TLS=transport, UCX_NET_DEVICES="lo", UCX_LOG_LEVEL="fatal")
    torch.set_num_threads(1)
    role(pipe)


class Peer:
    def __init__(self, stack, transport, role):
        self._pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=enter, args=(transport, role, theirs))
        self.process.start()
        stack.callback(self.process.kill)

    def ask(self, *message):
        if message:
            self._pipe.send(message)
        assert self._pipe.poll(60)
        return self._pipe.recv()

    def strike(self, number):
        time.sleep(0.05)
        os.kill(self.process.pid, number)


@pytest.fixture(params=["sm,self,tcp", "tcp"], ids=["shared memory", "tcp"])
def start(request):
    with ExitStack() as stack:
        yield lambda role: Peer(stack, request.param, role)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_producer_serves_another_consumer_when_one_fails_in_mid_write(start, blow):
    producer, victim, other = start(produce), start(consume), start(consume)
    assert producer.ask(victim.ask()[0], 1, True) is None
    victim.strike(blow)
    time.sleep(0.3)
    victim.strike(signal.SIGKILL) if blow == signal.SIGSTOP else None
    assert producer.ask()
    assert producer.ask(other.ask()[0], 2, False) is None
    assert other.ask("read") == [[2], [0]]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_consumer_is_served_by_another_producer_when_one_fails_in_mid_write(start, blow):
    consumer, victim, other = start(consume), start(produce), start(produce)
    given_up, fresh = consumer.ask()
    assert victim.ask(given_up, 1, True) is None
    victim.strike(blow)
    assert other.ask(fresh, 2, False) is None
    if blow == signal.SIGSTOP:
        victim.strike(signal.SIGCONT)
        assert victim.ask(given_up, 3, False) is None
    assert consumer.ask("read") == [[3 if blow == signal.SIGSTOP else 1], [2]]
