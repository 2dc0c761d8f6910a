"""Ways to run asynchronous work side by side, so that it ends together."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from itertools import islice
from typing import Generic, TypeVar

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


async def in_order(calls: Iterable[AsyncGenerator[Result, None]], at_once: int) -> AsyncGenerator[Result, None]:
    """Yields the items of each call in turn, while up to `at_once` of the calls run."""
    waiting, begun = iter(calls), deque[Taker[Result]]()
    try:
        while True:
            begun.extend(map(Taker, islice(waiting, at_once - len(begun))))
            if not begun:
                return
            while entry := await begun[0].next_entry():
                yield entry[0]
            begun.popleft()
    finally:
        for taker in begun:
            taker.cancel()


async def merged(*streams: AsyncGenerator[Result, None]) -> AsyncGenerator[Result, None]:
    """Yields the items of all streams as they come. Each stream waits until its last item has been taken."""
    asked = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
    try:
        while asked:
            done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            for task in [one for one in asked if one in done]:
                stream = asked.pop(task)
                if not isinstance(task.exception(), StopAsyncIteration):
                    yield task.result()
                    asked[asyncio.ensure_future(anext(stream))] = stream
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)
        for stream in streams:
            await stream.aclose()


class Taker(Generic[Result]):
    """Takes a stream's items as soon as they are there, in a task of its own, and keeps them for a reader."""

    def __init__(self, items: AsyncGenerator[Result, None]) -> None:
        self._taken: asyncio.Queue[tuple[Result] | None] = asyncio.Queue()
        self._task = asyncio.create_task(self._take(items))
        self._task.add_done_callback(lambda _: self._taken.put_nowait(None))

    async def next_entry(self) -> tuple[Result] | None:
        """The next item, in a tuple. At the end it returns None, or raises the stream's error."""
        entry = await self._taken.get()
        if not entry and (error := self._task.result()):
            raise error
        return entry

    def cancel(self) -> None:
        self._task.cancel()

    async def _take(self, items: AsyncGenerator[Result, None]) -> Exception | None:
        try:
            async with aclosing(items):
                async for item in items:
                    self._taken.put_nowait((item,))
        except Exception as error:  # which asyncio would log, if nobody came to ask for it
            return error
        return None


async def read_ahead(items: AsyncGenerator[Result, None]) -> AsyncGenerator[Result, None]:
    """Yields the same items, but takes each as soon as it is there, so that a slow reader does not hold them up."""
    taker = Taker(items)
    try:
        while entry := await taker.next_entry():
            yield entry[0]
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
