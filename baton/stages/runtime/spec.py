"""What a replica is told when it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from baton.config import LogsConfig, StagesConfig
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.registry import open_family

USABLE = 0.92  # of a GPU; the rest is lost to fragments and the driver


@dataclass(frozen=True)
class Origin:
    """Where any node finds one and the same checkpoint."""

    source: str
    commit: str | None


@dataclass(frozen=True)
class ReplicaSpec:
    """All that a replica needs to start."""

    model: str
    stage: str
    folder: Path
    config: StagesConfig
    device: str
    dtype: str
    threads: int  # the most that it can use
    options: Mapping[str, Any] = field(default_factory=dict)  # the family's
    gpu_share: float = 1  # of what is usable of each GPU that it is given
    engine_memory: Mapping[str, Any] = field(default_factory=dict)  # vLLM's options that keep it within the plan
    quantization: str | None = None
    shares_weights: bool = False
    weights_id: str = ""  # the same for the stages of one model, and another if its weights or their form change
    holder: str | None = None  # the address of the shared weights' holder, which a replica works out for itself
    patience: float = 600  # seconds, after which a step that keeps its device busy is taken to hang
    origin: Origin | None = None  # on a cluster, where each replica finds its own `folder`
    logs: LogsConfig = field(default_factory=LogsConfig)
    trace_endpoint: str | None = None

    @property
    def number_type(self) -> str:
        """Of most of its weights."""
        return self.quantization or self.dtype

    def open_family(self) -> Family:
        return open_family(Checkpoint(self.folder), self.options)

    def on(self, seat: "GpuSlot") -> "ReplicaSpec":
        return replace(self, gpu_share=seat.share, engine_memory=seat.engine_memory, shares_weights=seat.shares_weights)


@dataclass(frozen=True)
class GpuSlot:
    """A replica's place on the GPUs."""

    gpus: tuple[str, ...]
    share: float  # without the weights that it shares
    shares_weights: bool = False
    engine_memory: Mapping[str, Any] = field(default_factory=dict)
