"""Keeps a request that kills its replica from taking its neighbours down again."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Quarantine:
    """The requests to one model that are running again. Any of them may be what killed the replica.

    So a last attempt runs beside none of the others, and only the request at fault loses all its attempts.
    """

    def __init__(self) -> None:
        self._attempts = Counter[object]()  # under way, by request
        self._last_attempts = Counter[object]()
        self._waiting: list[asyncio.Future[None]] = []

    @asynccontextmanager
    async def attempt(self, request: object, is_last: bool) -> AsyncIterator[None]:
        while (self._attempts if is_last else self._last_attempts).keys() - {request}:
            self._waiting.append(change := asyncio.get_running_loop().create_future())
            await change
        self._attempts += Counter({request: 1})
        self._last_attempts += Counter({request: int(is_last)})
        try:
            yield
        finally:
            self._attempts -= Counter({request: 1})
            self._last_attempts -= Counter({request: int(is_last)})
            waiting, self._waiting = self._waiting, []
            for change in waiting:
                if not change.cancelled():
                    change.set_result(None)
