"""Whose turn it is. Every queue of the server shares its device among lanes by the same weights."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")

MOST_OVERTAKES = 32  # of a request that is first in line and finds no room; then all wait until it has


class Share(NamedTuple):
    """A lane: one client's work of one kind and of about one size. Work in the same lane is served in order."""

    client: str = ""
    weight: float = 1  # the client's, which its busy lanes divide among them
    lane: str = ""

    def in_lane(self, name: str) -> "Share":
        """A part of this lane that takes turns of its own."""
        return Share(self.client, self.weight, f"{self.lane}/{name}")


def size_class(work: int) -> str:
    """Names an amount of work. Amounts that differ by a factor of eight never have the same name."""
    return str(work.bit_length() // 3)


def weights_of(busy: Iterable[Share]) -> dict[Share, float]:
    """The weight of each lane, while just these have work."""
    shares = list(dict.fromkeys(busy))
    lanes = Counter(share.client for share in shares)
    return {share: share.weight / lanes[share.client] for share in shares}


class FairPool:
    """Threads whose time is shared among lanes: the next turn goes to the lane that has had least for its weight."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._free = ThreadPoolExecutor(threads, thread_name_prefix=name), threads
        self._waiting: dict[Share, deque[asyncio.Future[None]]] = {}
        self._ahead: dict[Share, float] = {}  # seconds for its weight that a lane has had more than the last served

    async def run(
        self, share: Share, work: Callable[[], Result], within: AbstractContextManager[object] | None = None
    ) -> Result:
        """Runs `work` in its turn. `within` lasts as long as the thread works, even if the caller is cancelled."""
        await self._wait_for_turn(share)
        with ExitStack() as turn:
            turn.callback(self._end_turn, share, time.monotonic())
            turn.enter_context(within or nullcontext())
            result = asyncio.get_running_loop().run_in_executor(self._threads, work)
            until_done = turn.pop_all()
        result.add_done_callback(lambda _: until_done.close())
        return await asyncio.shield(result)

    async def _wait_for_turn(self, share: Share) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(share, deque()).append(turn)
        self._give_turns()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn had just come
                self._end_turn(share, time.monotonic())
            raise

    def _end_turn(self, share: Share, began: float) -> None:
        weight = weights_of([share, *self._waiting])[share]
        self._ahead[share] = self._ahead.get(share, 0) + (time.monotonic() - began) / weight
        self._free += 1
        self._give_turns()

    def _give_turns(self) -> None:
        while self._free and self._waiting:
            share = min(self._waiting, key=lambda one: self._ahead.get(one, 0))
            turn = self._waiting[share].popleft()
            if not self._waiting[share]:
                del self._waiting[share]
            if not turn.cancelled():
                passed = self._ahead.get(share, 0)
                self._ahead = {one: lead - passed for one, lead in self._ahead.items() if lead > passed}
                self._free -= 1
                turn.set_result(None)
        if not self._waiting:
            self._ahead.clear()
