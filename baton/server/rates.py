"""The limits of one API key: requests in a minute, and at once."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from baton.config import KeyConfig
from baton.errors import Overloaded

MINUTE = 60
CODE = "rate_limit_exceeded"


class Rate:
    """What the keys of one name have used. A request that is refused here does not count."""

    def __init__(self) -> None:
        self._starts = deque[float]()  # within the last minute
        self._running = 0

    @contextmanager
    def counting(self, key: KeyConfig) -> Iterator[None]:
        self._check_minute(key)
        if (most := key.concurrent_requests) and self._running >= most:
            raise Overloaded(f"The key {key.name} may have {most:,} requests under way at once.", CODE)
        self.count_start(key)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def count_start(self, key: KeyConfig) -> None:
        """Counts a request against the minute alone, as one over a socket that counts as under way by itself."""
        self._check_minute(key)
        if key.requests_per_minute:
            self._starts.append(time.monotonic())

    def headers(self, key: KeyConfig) -> dict[str, str]:
        """OpenAI's headers for the limit by the minute, if the key has one."""
        if not (most := key.requests_per_minute):
            return {}
        self._forget_old()
        until_whole = self._starts[-1] + MINUTE - time.monotonic() if self._starts else 0
        return {
            "x-ratelimit-limit-requests": str(most),
            "x-ratelimit-remaining-requests": str(max(0, most - len(self._starts))),
            "x-ratelimit-reset-requests": f"{math.ceil(until_whole)}s",
        }

    def _check_minute(self, key: KeyConfig) -> None:
        self._forget_old()
        if (most := key.requests_per_minute) and len(self._starts) >= most:
            wait = self._starts[-most] + MINUTE - time.monotonic()
            raise Overloaded(f"The key {key.name} may make {most:,} requests a minute.", CODE, wait)

    def _forget_old(self) -> None:
        while self._starts and self._starts[0] <= time.monotonic() - MINUTE:
            self._starts.popleft()
