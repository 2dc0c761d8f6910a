"""Real NIXL between a sender and a pool, and the arithmetic on either side."""

import queue
import subprocess
import sys

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.kv_cache_interface import KVCacheLayout

from baton.kv_transfer.connector import WriteConnector
from baton.kv_transfer.layout import PagedCache
from baton.kv_transfer.messages import Destination, Receipt, RefusedTransfer, Run, TransferError, Write
from baton.kv_transfer.pages import PageTable
from baton.kv_transfer.pool import PagePool
from baton.kv_transfer.sender import Sender

LAYERS, BLOCKS, HEADS, TOKENS, WIDTH = 3, 12, 4, 8, 6


def cache_in(layout, heads=slice(None), dtype=torch.float32):
    """The same numbers in any memory order, as [layers, blocks, heads, tokens, width]."""
    values = torch.arange(LAYERS * BLOCKS * HEADS * TOKENS * WIDTH).view(LAYERS, BLOCKS, HEADS, TOKENS, WIDTH).to(dtype)
    order = layout.stride_order
    return values[:, :, heads].permute(order).contiguous().permute([order.index(axis) for axis in range(5)])


def send(sender, blocks, write):
    ended = queue.SimpleQueue()
    sender.send(blocks, write, ended.put)
    return ended.get(timeout=60)


@pytest.fixture(scope="module")
def pool():
    return PagePool(8, (LAYERS, HEADS, WIDTH), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(("shards", "block_size"), [(1, TOKENS), (2, TOKENS), (4, TOKENS), (1, 2 * TOKENS)])
@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_rows_arrive_in_order_from_any_layout(pool, layout, shards, block_size):
    blocks, start, rows, pages, share = [4, 1, 2, 5], 3, 27, range(2, 5), HEADS // shards
    write = Write("w", start, pool.destination(pages).part(5, rows))
    pool._rows.fill_(-1)
    for shard in range(shards):
        cache = PagedCache(list(cache_in(layout, slice(shard * share, (shard + 1) * share))), block_size, shard, shards)
        with pool.receiving():
            assert send(Sender(cache), blocks, write) is None
    [(whole,), (prefix,)] = pool.read(
        pages, Receipt((Run(5, rows, cache.arrangement),), (((0, rows),), ((0, 9),)), (), (0, 0))
    )
    by_slot = cache_in(KVCacheLayout.LBHNC).transpose(2, 3).flatten(1, 2)
    slots = [block * block_size + token for block in blocks for token in range(block_size)]
    assert torch.equal(whole, by_slot[:, slots[start : start + rows]])
    assert torch.equal(prefix, whole[:, :9])
    assert (pool._rows != -1).sum() == whole.numel()
    assert shards > 1 or whole.untyped_storage().data_ptr() == pool._rows.data_ptr()


def test_adjacent_blocks_are_one_piece(pool):
    cache = PagedCache(list(cache_in(KVCacheLayout.LBNHC)), TOKENS)
    assert len(cache.pieces([2, 3, 4, 9], Write("w", 0, pool.destination(range(2))))) == 2 * LAYERS


@pytest.mark.parametrize(
    ("dtype", "blocks", "reason"), [(torch.float16, [1, 2], "destination takes"), (torch.float32, [1], "fewer than 16")]
)
def test_a_write_that_would_be_wrong_or_short_is_an_error(pool, dtype, blocks, reason):
    sender = Sender(PagedCache(list(cache_in(KVCacheLayout.LBNHC, dtype=dtype)), TOKENS))
    refusal = send(sender, blocks, Write("w", 0, pool.destination(range(1))))
    assert (type(refusal), reason in str(refusal)) == (RefusedTransfer, True)


def test_rows_beyond_a_destination_or_a_run_are_refused(pool):
    with pytest.raises(TransferError):
        pool.destination(range(1)).part(10, 7)
    arrangement = PagedCache(list(cache_in(KVCacheLayout.LBNHC)), TOKENS).arrangement
    with pytest.raises(TransferError):
        pool.read(range(1), Receipt((Run(0, 4, arrangement),), (((0, 5),),), (), (0, 0)))


RECEIVER = f"""
import sys, msgspec, torch
from baton.kv_transfer.pool import PagePool
pool = PagePool(1, {(LAYERS, HEADS, WIDTH)}, torch.float32, torch.device("cpu"))
with pool.receiving():
    print("at", msgspec.json.encode(pool.destination(range(1))).decode(), flush=True)
    sys.stdin.read()
"""


def test_a_sender_outlives_its_receiver(pool):
    sender = Sender(PagedCache(list(cache_in(KVCacheLayout.LBNHC)), TOKENS))
    with subprocess.Popen([sys.executable, "-c", RECEIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as receiver:
        line = next(line for line in receiver.stdout if line.startswith(b"at "))
        write = Write("w", 0, msgspec.json.decode(line[3:], type=Destination))
        assert send(sender, [1, 2], write) is None
        receiver.kill()
    assert send(sender, [1, 2], write) is not None
    with pool.receiving():
        assert send(sender, [1, 2], Write("w", 0, pool.destination(range(1)))) is None


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_connector_asks_of_the_cache_what_vllms_own_does(device):
    config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_producer", kv_buffer_device=device)
    assert WriteConnector.kv_cache_access(config) == KVConnectorFactory.get_connector_class(config).kv_cache_access(
        config
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 9))))
def test_pages_are_never_shared_and_never_lost(moves):
    table, taken = PageTable(20), []
    for gives_back, number in moves:
        used = {page for pages in taken for page in pages}
        assert table.held == len(used)
        if gives_back and taken:
            table.give_back(taken.pop(number % len(taken)))
        elif pages := table.take(number):
            assert len(pages) == number
            assert set(pages) <= set(range(20)) - used
            taken.append(pages)
        else:
            assert all(used & set(range(start, start + number)) for start in range(21 - number))
