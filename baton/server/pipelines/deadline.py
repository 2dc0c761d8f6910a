"""Gives up a request that no longer advances."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from baton.errors import Silent

LOOKS = 4  # within the limit, so that one late answer of a busy replica ends nothing


@asynccontextmanager
async def while_advancing(limit: float, idle_seconds: Callable[[], Awaitable[float]]) -> AsyncIterator[None]:
    """Raises `Silent` in the block once nothing has been done for `limit` seconds, as `idle_seconds` tells."""
    advanced = time.monotonic()
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        nonlocal advanced
        while True:
            with suppress(Exception):  # stages that cannot be asked, for whatever reason, have shown no progress
                idle = await idle_seconds()
                advanced = max(advanced, time.monotonic() - idle)
            if (left := advanced + limit - time.monotonic()) <= 0:
                return alarm.reschedule(0)
            await asyncio.sleep(min(left, limit / LOOKS))

    # Most blocks are the wait for one token, and end long before they need a watcher.
    timer = asyncio.get_running_loop().call_later(limit / LOOKS, lambda: watchers.append(asyncio.create_task(watch())))
    try:
        async with asyncio.timeout(None) as alarm:
            yield
    except TimeoutError:
        message = f"The request did not advance for {limit:g} seconds, and was given up."
        raise Silent(message, code="deadline_exceeded") from None
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
