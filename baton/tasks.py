"""Work side by side that ends together."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


async def gather(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Unlike asyncio's, it cancels the rest after a failure; unlike a task group, it raises that failure itself."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
