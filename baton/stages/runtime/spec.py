"""What a replica is told when it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from baton.config import LogsConfig
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.registry import open_family
from baton.telemetry.collector import Collector

if TYPE_CHECKING:
    from baton.stages.kind import Kind


@dataclass(frozen=True)
class Origin:
    """Where any node finds one and the same checkpoint."""

    source: str
    commit: str | None


@dataclass(frozen=True)
class GpuSlot:
    """One replica's GPUs, and its part of their memory."""

    gpus: tuple[str, ...]
    share: float  # without the weights that it shares
    shares_weights: bool = False
    memory_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ReplicaSpec:
    model: str
    kind: "Kind"
    section: Any  # of the configuration; an instance of `kind.section`
    folder: Path
    device: str
    dtype: str
    threads: int  # the most that it can use
    options: Mapping[str, Any] = field(default_factory=dict)  # the family's
    callers: tuple["Kind", ...] = ()  # the model's other stages that call this one
    gpu_share: float = 1  # of what is usable of each GPU that it is given
    memory_options: Mapping[str, Any] = field(default_factory=dict)  # that keep it within the plan; see `Memory`
    quantization: str | None = None
    shares_weights: bool = False
    weights_id: str = ""  # the same for the stages of one model, and another if its weights or their form change
    holder: str | None = None  # the address of the shared weights' holder, which a replica works out for itself
    patience: float = 600  # seconds, after which a step that keeps its device busy is taken to hang
    origin: Origin | None = None  # on a cluster, where each replica finds its own `folder`
    logs: LogsConfig = field(default_factory=LogsConfig)
    collector: Collector | None = None

    @property
    def stage(self) -> str:
        return self.kind.stage

    @property
    def partners(self) -> list["Kind"]:
        """The stages that this one sends tensors to, or receives them from."""
        senders = self.kind.calls if self.kind.receives_tensors else ()
        return [*senders, *(caller for caller in self.callers if caller.receives_tensors)]

    @property
    def number_type(self) -> str:
        """The type in which it holds most of its weights."""
        return self.quantization or self.dtype

    def open_family(self) -> Family:
        return open_family(Checkpoint(self.folder), self.options)

    def import_class(self, family: Family) -> Any:
        """The class that the family names, as "module:class", in the attribute that this stage runs."""
        return resolve_name(getattr(family, self.kind.attribute))

    def in_slot(self, slot: GpuSlot) -> "ReplicaSpec":
        shares = slot.shares_weights
        return replace(self, gpu_share=slot.share, memory_options=slot.memory_options, shares_weights=shares)
