"""Which kind of device, number type and threads each stage gets, and how much memory it needs there."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.config import Config, ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.placement.machine import Machine
from baton.stages.kind import Kind, StageConfig
from baton.stages.kinds import kinds_of, written_sections
from baton.stages.memory import Budget, Memory
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec
from baton.telemetry.collector import find_collector

WEIGHTS_PER_THREAD = 10_000_000


@dataclass(frozen=True)
class Placement:
    """The plan for one stage of one model."""

    spec: ReplicaSpec
    memory: Memory
    replicas: int  # that room is kept for
    workers: int  # of each replica; each takes a GPU
    budget: Budget  # of each worker
    shareable: Mapping[str, int] = field(default_factory=dict)  # bytes of that, by group, that it may hold with others
    slots: tuple[GpuSlot, ...] = ()  # one for each replica, on GPUs
    group: str | None = None  # of a cluster's nodes
    most_per_node: int | None = None  # of that group

    @property
    def private_bytes(self) -> int:
        return self.budget.total - sum(self.shareable.values())

    @property
    def offloaded(self) -> int:
        """The bytes that all its workers on GPUs keep in the host's memory."""
        return self.replicas * self.workers * self.memory.offloaded_bytes()


def place(config: Config, model: ModelConfig, family: Family, machines: Mapping[str, Machine]) -> list[Placement]:
    """Plans each stage for its machine. It assigns no GPU slots, since those depend on the other models."""
    kinds = kinds_of(family)
    sections = {stage: kind.read_section(model) for stage, kind in kinds.items()}
    obstacles = {stage: _obstacle_to_sharing(section, family) for stage, section in sections.items()}
    if model.share_weights is True and all(obstacles.values()):
        raise StartError(f"This model cannot honour share_weights: true, since {next(iter(obstacles.values()))}")
    for stage, section in (written_sections(model) | sections).items():
        section.check(family, is_used=stage in kinds)
    devices = {stage: _device(config, kind, sections[stage], machines[stage]) for stage, kind in kinds.items()}
    quantization = _quantization(config, model, family, kinds)
    dtype = "bfloat16" if quantization and config.dtype == "auto" else config.dtype
    weights_id = _weights_id(model, family, sections, (dtype, quantization))
    placements = []
    for stage, kind in kinds.items():
        section, machine, workers = sections[stage], machines[stage], sections[stage].count_workers()
        spec = ReplicaSpec(
            model=model.served_name,
            kind=kind,
            section=section,
            folder=family.checkpoint.folder,
            device=devices[stage],
            dtype=kind.dtype or _dtype(dtype, stage, kinds, devices, machines),
            threads=_threads(kind, section, family, machine.cores),
            options=model.options,
            callers=tuple(caller for caller in kinds.values() if kind in caller.calls),
            patience=max(config.limits.silence_seconds, ReplicaSpec.patience),
            quantization=None if kind.dtype else quantization,
            shares_weights=model.share_weights is True and not obstacles[stage],
            weights_id=weights_id,
            logs=config.logs,
            collector=find_collector(config.traces),
        )
        memory = kind.memory(spec, family)
        # Where Ray picks the devices, replicas may not land together.
        may_share = model.share_weights is not False and not obstacles[stage] and machine.is_own
        groups = memory.weight_groups() if may_share else {}
        placements.append(Placement(spec, memory, section.most_replicas, workers, memory.budget(), groups))
    return placements


def _device(config: Config, kind: Kind, section: StageConfig, machine: Machine) -> str:
    if not kind.runs_on_gpu:
        if section.device == "cuda" or section.gpus:
            raise StartError("This model runs only on a CPU")
        return "cpu"
    asked = section.device
    if asked == "auto":
        asked = "cuda" if section.gpus else config.device
    if asked == "cuda" and not machine.gpus:
        raise StartError("The device cuda was asked for, but there is no GPU. Leave it out to use the CPU")
    return "cuda" if machine.gpus and asked != "cpu" else "cpu"


def _dtype(
    asked: str, stage: str, kinds: Mapping[str, Kind], devices: Mapping[str, str], machines: Mapping[str, Machine]
) -> str:
    if asked != "auto":
        return asked
    if any(kind.receives_tensors for kind in kinds.values()) and "cuda" in devices.values():
        # Stages that hand tensors over must agree.
        return "bfloat16" if all(gpu.has_bfloat16 for one in machines.values() for gpu in one.gpus) else "float32"
    if devices[stage] == "cpu":
        return "bfloat16" if machines[stage].has_bfloat16 else "float32"
    return "auto"


def _threads(kind: Kind, section: StageConfig, family: Family, cores: int) -> int:
    """The most threads for one worker. A small model's products may be over before a second thread has woken."""
    cores //= section.most_replicas if kind.keeps_its_threads else section.count_workers()
    weights = sum(map(math.prod, family.checkpoint.shapes.values()))
    if weights and not kind.uses_all_cores:
        cores = min(cores, weights // WEIGHTS_PER_THREAD)
    return max(1, cores)


def _quantization(config: Config, model: ModelConfig, family: Family, kinds: Mapping[str, Kind]) -> str | None:
    """The model's own quantization, or else the server's, which passes over a model that cannot take it."""
    if all(kind.dtype for kind in kinds.values()):
        if model.quantization:
            raise StartError("This model cannot honour the option quantization")
        return None
    if not (stored := _stored_quantization(family)):
        return model.quantization or config.quantization
    if model.quantization not in (None, stored):
        raise StartError(f"This checkpoint is quantised already, with {stored}. Leave out the option quantization")
    return None


def _stored_quantization(family: Family) -> str | None:
    config = family.checkpoint.config
    described = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return str(described.get("quant_method", "a method of its own")) if isinstance(described, dict) else None


def _obstacle_to_sharing(section: StageConfig, family: Family) -> str | None:
    if not family.can_share_weights:
        return "its family does not allow it"
    return "its checkpoint is stored quantised" if _stored_quantization(family) else section.obstacle_to_sharing()


def _weights_id(model: ModelConfig, family: Family, sections: Mapping[str, StageConfig], number_types: object) -> str:
    """A digest of all that shapes the weights. A holder outlasts an update, and must not lend the old ones again."""
    files = [(str(file), file.stat().st_mtime_ns) for file in family.checkpoint.weight_files]
    options = [section.computing_options() for section in sections.values()]
    return hashlib.sha256(repr((model.served_name, files, model.options, options, number_types)).encode()).hexdigest()
