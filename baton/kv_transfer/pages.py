"""Which pages of a pool are in use."""

PAGE_ROWS = 16


def pages_for(rows: int) -> int:
    return -(-rows // PAGE_ROWS)


class PageTable:
    """Hands out consecutive pages, so that attention reads a context as one tensor and a write merges its blocks."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._taken: list[range] = []  # in order

    @property
    def held(self) -> int:
        return sum(map(len, self._taken))

    def take(self, count: int) -> range | None:
        """Takes `count` pages from the first gap that is long enough, or returns None if there is none."""
        start = 0
        for index, following in enumerate([*self._taken, range(self.capacity, self.capacity)]):
            if following.start - start >= count:
                self._taken.insert(index, range(start, start + count))
                return self._taken[index]
            start = following.stop
        return None

    def give_back(self, pages: range) -> None:
        self._taken.remove(pages)
