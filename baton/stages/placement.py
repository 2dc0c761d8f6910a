"""Which device, number type and share of the machine each replica gets."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.config import Config, ModelConfig
from baton.errors import BadRequest, StartError
from baton.models.family import Family
from baton.stages.messages import ReplicaSpec
from baton.stages.processes import ENGINE_DEVICE

NATIVE_BFLOAT16 = {"avx512_bf16", "amx_bf16", "bf16"}
WEIGHTS_PER_THREAD = 10_000_000


@dataclass(frozen=True)
class Machine:
    gpus: int
    cores: int
    has_bfloat16: bool  # a CPU without it multiplies bfloat16 eight times slower than float32

    @classmethod
    def here(cls, gpus: int) -> "Machine":
        flags = set(Path("/proc/cpuinfo").read_text().split())
        return cls(gpus, len(os.sched_getaffinity(0)), bool(flags & NATIVE_BFLOAT16))


@dataclass(frozen=True)
class Placement:
    spec: ReplicaSpec
    replicas: int
    gpus: float  # for each replica


def place(config: Config, families: Sequence[Family], machine: Machine) -> list[Placement]:
    """Each replica has GPUs of its own if there are enough. Otherwise those that need one share the rest evenly."""
    if config.device == "cuda" and not machine.gpus:
        raise StartError("--device cuda was asked for, but there is no GPU. Leave it out to use the CPU")
    device = "cuda" if machine.gpus and config.device != "cpu" else "cpu"
    for model, family in zip(config.models, families, strict=True):
        _check_options(model, family)
    stages = [
        (model, family, stage, getattr(model.stages, stage).replicas, _workers(model, stage))
        for model, family in zip(config.models, families, strict=True)
        for stage in family.stages
    ]
    share = _gpu_share([workers for *_, replicas, workers in stages for _ in range(replicas)], machine, device)
    placements = []
    for model, family, stage, replicas, workers in stages:
        spec = ReplicaSpec(
            model=model.served_name,
            stage=stage,
            folder=family.checkpoint.folder,
            config=model.stages,
            device=device,
            dtype=_dtype(config.dtype, device, stage, family, machine),
            gpu_share=share if workers == 1 else 1,
            threads=_threads(stage, family, machine.cores // (replicas * workers)),
        )
        placements.append(Placement(spec, replicas, gpus=spec.gpu_share * workers if device == "cuda" else 0))
    return placements


def environment(spec: ReplicaSpec) -> Mapping[str, str]:
    """What a replica sets before it imports torch."""
    if spec.device == "cuda":
        return {ENGINE_DEVICE: "cuda", "NVIDIA_TF32_OVERRIDE": "0"}  # or float32 convolutions would keep 10 bits
    return {
        ENGINE_DEVICE: "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": str(spec.threads),
        "GOMP_SPINCOUNT": "10000",  # an idle thread soon leaves its core to another stage
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def _check_options(model: ModelConfig, family: Family) -> None:
    ar = model.stages.ar
    if family.engine_classes:
        for name in (*["adapters"] * bool(ar.adapters), *ar.chat.model_dump(exclude_defaults=True)):
            if name != "enable_prompt_tokens_details":
                raise StartError(f"{model.served_name}: this model cannot honour the option {name}")
    try:
        family.check_processor_options(ar.engine.get("mm_processor_kwargs"))
    except BadRequest as error:
        raise StartError(f"{model.served_name}: the engine option {error}") from None


def _threads(stage: str, family: Family, cores: int) -> int:
    """Stages mostly take turns, while the replicas of one stage work at the same time and so divide the cores.

    Only denoising has many rows in every product. In the other stages, a small model's products are over before a
    second thread has woken.
    """
    weights = sum(map(math.prod, family.checkpoint.shapes.values()))
    return max(1, cores if stage == "diffusion" or not weights else min(cores, weights // WEIGHTS_PER_THREAD))


def _workers(model: ModelConfig, stage: str) -> int:
    engine = model.stages.ar.engine if stage == "ar" else {}
    sizes = [engine.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise StartError(f"{model.served_name}: a parallel size must be a whole number of at least 1")
    return math.prod(sizes)


def _gpu_share(workers_by_replica: Sequence[int], machine: Machine, device: str) -> float:
    if device == "cpu":
        return 1
    singles = workers_by_replica.count(1)
    parallel = sum(workers_by_replica) - singles
    if machine.gpus < (needed := parallel + min(singles, 1)):
        raise StartError(f"These replicas need {needed} GPUs and there are {machine.gpus}. Use fewer or smaller ones")
    sharers = math.ceil(singles / (machine.gpus - parallel)) if singles else 1
    return math.floor(100 / sharers) / 100


def _dtype(asked: str, device: str, stage: str, family: Family, machine: Machine) -> str:
    if stage == "acoustic":
        return "float32"  # a codec is small, and in 16 bits its samples are audibly off
    if asked != "auto":
        return asked
    if device == "cpu":
        return "bfloat16" if machine.has_bfloat16 else "float32"
    return "bfloat16" if family.painter else "auto"  # stages that hand tensors over must agree
