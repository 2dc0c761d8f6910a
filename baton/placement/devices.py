"""Which kind of device, number type and threads each stage gets, and how much memory it needs there."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from baton.config import Config, ModelConfig, StagesConfig
from baton.errors import BadRequest, StartError
from baton.models.family import Family
from baton.placement.machine import Machine
from baton.processes import ENGINE_DEVICE
from baton.stages.memory import Budget, cache_overhead, estimate, offloaded_bytes, weight_groups
from baton.stages.runtime.spec import GpuSlot, ReplicaSpec

WEIGHTS_PER_THREAD = 10_000_000
ON_CPU = {
    ENGINE_DEVICE: "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "GOMP_SPINCOUNT": "50000",  # after about a millisecond, an idle thread leaves its core to another stage
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")  # two names of one setting
OFFLOADING = ("cpu_offload_gb", "offload_group_size")  # engine options that work through vLLM's own stacks of layers


@dataclass(frozen=True)
class Placement:
    spec: ReplicaSpec
    replicas: int  # that room is kept for
    workers: int  # of each replica; each takes a GPU
    budget: Budget  # of each worker
    shareable: Mapping[str, int] = field(default_factory=dict)  # bytes of that, by group, that it may hold with others
    offloaded: int = 0  # bytes that each worker on a GPU keeps in the host's memory
    cache_overhead: int = 0  # bytes of an engine's cache that hold no context
    seats: tuple[GpuSlot, ...] = ()  # one for each replica, on GPUs
    group: str | None = None  # of a cluster's nodes
    most_per_node: int | None = None  # of that group

    @property
    def private_bytes(self) -> int:
        return self.budget.total - sum(self.shareable.values())


def place(config: Config, model: ModelConfig, family: Family, machines: Mapping[str, Machine]) -> list[Placement]:
    """Each stage on its machine. Without seats, which depend on the other models."""
    _check_options(model, family)
    devices = {stage: _device(config, model, stage, family, machines[stage]) for stage in family.stages}
    quantization = _quantization(config, model, family)
    dtype = "bfloat16" if quantization and config.dtype == "auto" else config.dtype
    weights_id = _weights_id(model, family, (dtype, quantization))
    placements = []
    for stage, device in devices.items():
        replicas, workers = model.stages.of(stage).most_replicas, count_workers(model.stages, stage)
        can_share = not _why_not_shared(model.stages, stage, family)
        spec = ReplicaSpec(
            model=model.served_name,
            stage=stage,
            folder=family.checkpoint.folder,
            config=model.stages,
            device=device,
            dtype=_dtype(dtype, devices, stage, family, machines),
            threads=_threads(stage, family, machines[stage].cores // (replicas if family.synthesiser else workers)),
            options=model.options,
            patience=max(config.limits.silence_seconds, ReplicaSpec.patience),
            quantization=quantization if stage != "acoustic" else None,
            shares_weights=can_share and model.share_weights is True,
            weights_id=weights_id,
            logs=config.logs,
            trace_endpoint=config.traces.endpoint,
        )
        # Where Ray picks the devices, replicas may not land together.
        counts_on_sharing = can_share and model.share_weights is not False and machines[stage].is_own
        placements.append(
            Placement(
                spec,
                replicas,
                workers,
                estimate(spec, family, workers),
                shareable=weight_groups(spec, family) if counts_on_sharing else {},
                offloaded=offloaded_bytes(spec, family, workers),
                cache_overhead=cache_overhead(spec, family) // workers if stage == "ar" else 0,
            )
        )
    return placements


def environment(spec: ReplicaSpec) -> Mapping[str, str]:
    """What a replica sets before it imports torch."""
    # Inductor's own choice is in the temporary folder, which goes when the server stops.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton", "inductor")
    common = {"TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(cache))}
    if spec.device == "cpu":
        return common | ON_CPU | {"OMP_NUM_THREADS": str(spec.threads)}
    common |= _without_expandable_segments() if spec.open_family().painter else {}
    return common | {
        ENGINE_DEVICE: "cuda",
        "NVIDIA_TF32_OVERRIDE": "0",  # or float32 convolutions would keep 10 bits
        # That cache would keep a dead peer's whole pool mapped, and so allocated.
        "UCX_CUDA_IPC_CACHE": os.environ.get("UCX_CUDA_IPC_CACHE", "n"),
    }


def _without_expandable_segments() -> dict[str, str]:
    """The user's settings of torch's allocator, but for the one that moves memory which NIXL has registered."""
    given = {name: os.environ[name] for name in ALLOCATOR_SETTINGS if name in os.environ}
    return {name: re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", value) for name, value in given.items()}


def _quantization(config: Config, model: ModelConfig, family: Family) -> str | None:
    """The model's own, or else the server's, which passes over a model that cannot take it."""
    if "ar" not in family.stages:
        if model.quantization:
            raise StartError("This model cannot honour the option quantization")
        return None
    if not (stored := _stored_quantization(family)):
        return model.quantization or config.quantization
    if model.quantization not in (None, stored):
        raise StartError(f"This checkpoint is quantised already, with {stored}. Leave out the option quantization")
    return None


def _weights_id(model: ModelConfig, family: Family, number_types: tuple[str, str | None]) -> str:
    """A holder outlasts an update of a cluster's models, and must not lend the old weights to the new replicas."""
    files = [(str(file), file.stat().st_mtime_ns) for file in family.checkpoint.weight_files]
    described = (model.served_name, files, model.options, model.stages.ar.engine.get("hf_overrides"), number_types)
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _stored_quantization(family: Family) -> str | None:
    config = family.checkpoint.config
    described = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return str(described.get("quant_method", "a method of its own")) if isinstance(described, dict) else None


def _why_not_shared(stages: StagesConfig, stage: str, family: Family) -> str | None:
    """What keeps a stage from sharing its weights, if anything does."""
    engine = stages.ar.engine if stage == "ar" else {}
    if not family.can_share_weights:
        return "its family does not allow it"
    if _stored_quantization(family):
        return "its checkpoint is stored quantised"
    if count_workers(stages, stage) > 1:
        return "its engine is split over several devices"
    for name in ("quantization", "load_format", "speculative_config", "model_impl", *OFFLOADING):
        if engine.get(name):
            return f"it has the engine option {name}"
    return None


def _check_options(model: ModelConfig, family: Family) -> None:
    ar = model.stages.ar
    obstacles = [_why_not_shared(model.stages, stage, family) for stage in family.stages]
    if model.share_weights is True and all(obstacles):
        raise StartError(f"This model cannot honour share_weights: true, since {obstacles[0]}")
    if family.engine_classes or "ar" not in family.stages:
        offloading = filter(ar.engine.get, OFFLOADING)
        for name in (*["adapters"] * bool(ar.adapters), *offloading, *ar.chat.model_dump(exclude_defaults=True)):
            if name != "enable_prompt_tokens_details":
                raise StartError(f"This model cannot honour the option {name}")
    try:
        family.check_processor_options(ar.engine.get("mm_processor_kwargs"))
    except BadRequest as error:
        raise StartError(f"The engine option {error}") from None


def _device(config: Config, model: ModelConfig, stage: str, family: Family, machine: Machine) -> str:
    own = model.stages.of(stage)
    asked = own.device if own.device != "auto" else "cuda" if own.gpus else config.device
    if family.synthesiser:
        if own.device == "cuda" or own.gpus:
            raise StartError("This model runs only on a CPU")
        return "cpu"
    if asked == "cuda" and not machine.gpus:
        raise StartError("The device cuda was asked for, but there is no GPU. Leave it out to use the CPU")
    return "cuda" if machine.gpus and asked != "cpu" else "cpu"


def _threads(stage: str, family: Family, cores: int) -> int:
    """The most for a replica that has the machine to itself. A synthesiser keeps its number, whatever else runs.

    Only denoising has many rows in every product. In the other stages, a small model's products are over before a
    second thread has woken.
    """
    weights = sum(map(math.prod, family.checkpoint.shapes.values()))
    return max(1, cores if stage == "diffusion" or not weights else min(cores, weights // WEIGHTS_PER_THREAD))


def count_workers(stages: StagesConfig, stage: str) -> int:
    engine = stages.ar.engine if stage == "ar" else {}
    sizes = [engine.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data")]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise StartError("A parallel size must be a whole number of at least 1")
    return math.prod(sizes)


def _dtype(asked: str, devices: Mapping[str, str], stage: str, family: Family, machines: Mapping[str, Machine]) -> str:
    if stage == "acoustic":
        return "float32"  # a codec is small, and in 16 bits its samples are audibly off
    if asked != "auto":
        return asked
    if family.painter and "cuda" in devices.values():
        # Stages that hand tensors over must agree.
        return "bfloat16" if all(gpu.has_bfloat16 for one in machines.values() for gpu in one.gpus) else "float32"
    if devices[stage] == "cpu":
        return "bfloat16" if machines[stage].has_bfloat16 else "float32"
    return "auto"
