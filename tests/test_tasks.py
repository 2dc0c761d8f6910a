import asyncio

import pytest

from baton.tasks import joined


def test_the_first_text_goes_at_once_and_the_rest_together_without_waiting_for_the_end_of_the_pause():
    async def texts():
        for text in "abc":
            yield text
            await asyncio.sleep(0.01)
        raise ValueError("after c")

    async def read():
        async for text in joined(texts(), lambda: 3600):
            received.append(text)

    received = []
    with pytest.raises(ValueError, match="after c"):
        asyncio.run(read())
    assert received == ["a", "bc"]
