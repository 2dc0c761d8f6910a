"""Where a request's time went."""

from collections.abc import Mapping


class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by phase
        self._transfer_bytes = 0

    def add(self, seconds: Mapping[str, float], transfer_bytes: int = 0) -> None:
        for phase, spent in seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0) + spent
        self._transfer_bytes = transfer_bytes or self._transfer_bytes

    @property
    def fields(self) -> dict[str, float]:
        """As a response tells it."""
        sizes = {"transfer_bytes": self._transfer_bytes} if self._transfer_bytes else {}
        return {f"{phase}_ms": round(1000 * spent, 2) for phase, spent in self.seconds.items()} | sizes
