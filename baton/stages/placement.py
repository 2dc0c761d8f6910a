"""Which kind of device, number type and threads each stage gets, and how much memory it needs there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from baton.config import Config, ModelConfig, StagesConfig
from baton.errors import BadRequest, StartError
from baton.models.family import Family
from baton.stages.budget import Budget, estimate
from baton.stages.machine import Machine
from baton.stages.processes import ENGINE_DEVICE
from baton.stages.spec import ReplicaSpec, Seat

WEIGHTS_PER_THREAD = 10_000_000
ON_CPU = {
    ENGINE_DEVICE: "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "GOMP_SPINCOUNT": "50000",  # after about a millisecond, an idle thread leaves its core to another stage
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@dataclass(frozen=True)
class Placement:
    spec: ReplicaSpec
    replicas: int  # that room is kept for
    workers: int  # of each replica; each takes a GPU
    budget: Budget  # of each worker
    seats: tuple[Seat, ...] = ()  # one for each replica, on GPUs
    group: str | None = None  # of a cluster's nodes
    most_per_node: int | None = None  # of that group


def place(config: Config, model: ModelConfig, family: Family, machines: Mapping[str, Machine]) -> list[Placement]:
    """Each stage on its machine. Without seats, which depend on the other models."""
    _check_options(model, family)
    devices = {stage: _device(config, model, stage, family, machines[stage]) for stage in family.stages}
    dtype = "bfloat16" if model.quantization and config.dtype == "auto" else config.dtype
    placements = []
    for stage, device in devices.items():
        replicas, workers = model.stages.of(stage).most_replicas, count_workers(model.stages, stage)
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
            in_fp8=model.quantization == "fp8" and stage != "acoustic",
            logs=config.logs,
            trace_endpoint=config.traces.endpoint,
        )
        placements.append(Placement(spec, replicas, workers, estimate(spec, family, workers)))
    return placements


def environment(spec: ReplicaSpec) -> Mapping[str, str]:
    """What a replica sets before it imports torch."""
    if spec.device == "cuda":
        return {ENGINE_DEVICE: "cuda", "NVIDIA_TF32_OVERRIDE": "0"}  # or float32 convolutions would keep 10 bits
    return ON_CPU | {"OMP_NUM_THREADS": str(spec.threads)}


def _check_options(model: ModelConfig, family: Family) -> None:
    ar = model.stages.ar
    if model.quantization and "ar" not in family.stages:
        raise StartError("This model cannot honour the option quantization")
    if family.engine_classes or "ar" not in family.stages:
        for name in (*["adapters"] * bool(ar.adapters), *ar.chat.model_dump(exclude_defaults=True)):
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
