"""Where a request's time went, as its response tells it."""

from collections.abc import Mapping


class Timings:
    def __init__(self) -> None:
        self.fields: dict[str, float] = {}

    def add(self, seconds: Mapping[str, float], transfer_bytes: int = 0) -> None:
        for phase, spent in seconds.items():
            self.fields[f"{phase}_ms"] = round(self.fields.get(f"{phase}_ms", 0) + 1000 * spent, 2)
        if transfer_bytes:
            self.fields["transfer_bytes"] = transfer_bytes
