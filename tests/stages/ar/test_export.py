"""What the producer promises a consumer whose calls came out of order. The engine only takes requests."""

import asyncio
from types import SimpleNamespace

import pytest

from baton.kv_transfer.messages import BrokenTransfer, Destination, RowFormat, TransferError
from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.stages.ar.client import ExportOrder
from baton.stages.ar.export import Exporter

DESTINATION = Destination(b"", "DRAM", 0, 0, 16, RowFormat(1, 1, 2, "float32", 4))
ORDER = ExportOrder("one", (Prompt.of_text(1, 2),), Size(1, 1), DESTINATION)


class Engine:
    def __init__(self):
        self.requests, self.writes = asyncio.Queue(), []
        self.exporter = Exporter(self, self)

    def expect(self, write_id):
        self.writes.append(asyncio.get_running_loop().create_future())
        return self.writes[-1]

    async def add_request(self, request_id, *_):
        self.requests.put_nowait(request_id)
        (outputs := asyncio.Queue()).put_nowait(SimpleNamespace(finished=True, kv_transfer_params={}))
        return outputs

    async def abort(self, request_ids):
        """Too late: the write has begun."""


def test_an_export_that_its_cancellation_overtook_writes_nothing():
    async def scenario():
        engine = Engine()
        await engine.exporter.cancel(ORDER.id)
        with pytest.raises(TransferError, match="cancelled"):
            await engine.exporter.export(ORDER)
        assert engine.requests.empty()

    asyncio.run(scenario())


def test_a_second_copy_of_an_export_fails_but_only_once_the_first_writes_no_more():
    async def scenario():
        engine = Engine()
        first = asyncio.create_task(engine.exporter.export(ORDER))
        await engine.requests.get()
        second = asyncio.create_task(engine.exporter.export(ORDER))
        assert not (await asyncio.wait([second], timeout=0.1))[0]
        [write] = engine.writes
        write.set_result(None)
        with pytest.raises(BrokenTransfer, match="twice"):
            await second
        await first

    asyncio.run(scenario())
