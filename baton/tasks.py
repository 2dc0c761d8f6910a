"""Ways to run asynchronous work side by side, so that it ends together."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar

Result = TypeVar("Result")


async def gather(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Awaits all the work. The first failure cancels the rest, and is raised as it is, not in an exception group."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def watched(watch: Callable[[], Awaitable[Exception]], delay: float) -> AsyncIterator[None]:
    """Runs `watch` beside the block, and interrupts the block with the error that it returns.

    It starts only after `delay` seconds, since most blocks wait for one token and end long before they need a watcher.
    """
    watchers: list[asyncio.Task[Exception]] = []

    async def interrupt() -> Exception:
        error = await watch()
        alarm.reschedule(0)
        return error

    timer = asyncio.get_running_loop().call_later(delay, lambda: watchers.append(asyncio.create_task(interrupt())))
    try:
        async with asyncio.timeout(None) as alarm:
            yield
    except TimeoutError:
        if not alarm.expired():
            raise
        raise watchers[0].result() from None
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


async def read_ahead(items: AsyncGenerator[Result, None]) -> AsyncGenerator[Result, None]:
    """Yields the same items, but takes each as soon as it is there, so that a slow reader does not hold them up."""
    taken: asyncio.Queue[tuple[Result] | None] = asyncio.Queue()

    async def take() -> None:
        async with aclosing(items):
            async for item in items:
                taken.put_nowait((item,))

    taker = asyncio.create_task(take())
    taker.add_done_callback(lambda _: taken.put_nowait(None))
    try:
        while entry := await taken.get():
            yield entry[0]
        taker.result()
    finally:
        taker.cancel()


async def joined(texts: AsyncGenerator[str, None], pause: Callable[[], float]) -> AsyncGenerator[str, None]:
    """Yields texts as they come, but after each waits `pause()` seconds, and joins those that came meanwhile.

    The end, or a failure, does not wait.
    """
    pending: list[str] = []
    has_news = asyncio.Event()

    async def collect() -> None:
        async with aclosing(texts):
            async for text in texts:
                pending.append(text)
                has_news.set()

    collector = asyncio.create_task(collect())
    collector.add_done_callback(lambda _: has_news.set())
    try:
        while pending or not collector.done():
            await has_news.wait()
            has_news.clear()
            if pending:
                ready = "".join(pending)
                pending.clear()
                yield ready
                await asyncio.wait([collector], timeout=pause())
        collector.result()
    finally:
        collector.cancel()
