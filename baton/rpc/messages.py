"""What a caller sends to a replica of any kind, and what every replica says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.telemetry.traces import RequestTrace, current_trace


@dataclass(frozen=True)
class Call:
    """A call to a method of a stage. The caller's router lists in `sent_to` each actor that it has tried."""

    method: str
    arguments: tuple[object, ...]
    sent_to: list[str] = field(default_factory=list)
    trace: RequestTrace = field(default_factory=current_trace)


@dataclass(frozen=True)
class Load:
    running: int = 0
    queued: int = 0
    held_blocks: int = 0
    counters: Mapping[str, int] = field(default_factory=dict)  # since the replica started


@dataclass(frozen=True)
class ReplicaStatus:
    model: str
    stage: str
    state: str  # "starting", "ready" or "unavailable"
    node: str | None = None
    pid: int | None = None
    load: Load = Load()
    id: str | None = None  # Ray's, of the actor
