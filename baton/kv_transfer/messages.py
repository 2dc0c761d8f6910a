"""What the two ends of a transfer tell each other. A row is all that a cache holds of one token."""

from dataclasses import dataclass, replace


class TransferError(Exception):
    """The producer's answer that rows did not arrive. After it, the producer writes nothing more."""


class BrokenTransfer(TransferError):
    """The connection failed, so what had been sent may still be on its way."""


class RefusedTransfer(TransferError):
    """The producer cannot carry out this order, and would refuse it again."""


@dataclass(frozen=True)
class RowFormat:
    layers: int
    heads: int
    width: int  # values per head: the key, then the value
    dtype: str
    value_bytes: int

    @property
    def bytes(self) -> int:
        return self.layers * self.heads * self.width * self.value_bytes


@dataclass(frozen=True)
class Destination:
    """Room for `rows` rows in another process."""

    agent: bytes  # NIXL's description of that process and its memory
    memory: str  # DRAM or VRAM
    device: int
    address: int
    rows: int
    format: RowFormat

    def part(self, first: int, rows: int) -> "Destination":
        if first < 0 or first + rows > self.rows:
            raise RefusedTransfer(f"rows {first} to {first + rows} do not fit in a destination of {self.rows}")
        return replace(self, address=self.address + first * self.format.bytes, rows=rows)


@dataclass(frozen=True)
class Write:
    """An order on an engine request: once it has been prefilled, fill `destination` from its token `start` on."""

    id: str
    start: int
    destination: Destination


@dataclass(frozen=True)
class Arrangement:
    """How a producer laid out a run of rows: [shards, layers, rows, heads, width], or with heads before rows."""

    shards: int
    heads_first: bool


@dataclass(frozen=True)
class Run:
    """Consecutive rows of a destination, written in one piece."""

    first: int
    rows: int
    arrangement: Arrangement


@dataclass(frozen=True)
class Receipt:
    """The producer's answer that every row has arrived."""

    runs: tuple[Run, ...]
    contexts: tuple[tuple[tuple[int, int], ...], ...]  # each as pairs: a run's index, and how many of its first rows
    ropes: tuple[int, ...]  # each context's next position
    image_shape: tuple[int, int]  # height and width of what is to be drawn
    seconds: float = 0  # that the writes took after the last prefill
