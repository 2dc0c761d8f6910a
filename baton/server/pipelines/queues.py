"""The work that a gateway has taken on: who has how much of it, whether there is room, and how fast it goes."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.fairness import Share

MEASUREMENTS, FEWEST_MEASUREMENTS = 16, 3


class Queue:
    """One kind of work, in its own unit. A `client` is a share without a lane."""

    def __init__(self) -> None:
        self._held = Counter[Share]()
        self.entries = 0
        self._done = 0  # all the work that was ever answered
        self._rates = deque[tuple[float, int]](maxlen=MEASUREMENTS)  # each with the entries that it was measured under

    @property
    def total(self) -> int:
        return sum(self._held.values())

    def has_room(self, client: Share, room: int, overshoot: float) -> bool:
        """Whether the client may add work, of any size: small requests must not keep a large one out.

        A client alone gets all the room. Once it is full, only those below their share are let in, up to `overshoot`
        times the room. So it comes to be shared by the weights, and nothing is dropped that was let in.
        """
        if self.total < room:
            return True
        share = room * client.weight / sum(one.weight for one in {*self._held, client})
        return self._held[client] < share and sum(min(held, room) for held in self._held.values()) < overshoot * room

    def ahead_of(self, client: Share) -> float:
        """The work that is done before the client's next: its own, and what the others' turns add meanwhile."""
        own = self._held[client]
        return sum(min(held, own * other.weight / client.weight) for other, held in self._held.items()) if own else 0

    def seconds_for(self, work: float) -> float | None:
        """How long some work takes at the best rate of late, or None before there is one. It errs on the short side.

        A batch is faster than its parts, so a rate that was measured under less load is raised.
        """
        if len(self._rates) < FEWEST_MEASUREMENTS:
            return None
        return work / max(rate * math.sqrt(max(1, self.entries / entries)) for rate, entries in self._rates)

    @contextmanager
    def holding(self, client: Share, amount: int, was_answered: Callable[[], bool] = lambda: False) -> Iterator[None]:
        began, done_before = time.monotonic(), self._done
        self._held[client] += amount
        self.entries += 1
        entries_before = self.entries
        try:
            yield
        finally:
            if amount and was_answered():
                self._done += amount
                rate = (self._done - done_before) / max(time.monotonic() - began, 1e-6)
                self._rates.append((rate, max(entries_before, self.entries)))
            self.entries -= 1
            self._held[client] -= amount
            if not self._held[client]:
                del self._held[client]
