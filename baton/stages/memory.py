"""Estimates the memory of one worker of a stage, from the checkpoint's headers and the configuration."""

import math
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from baton.models.demand import IN_A_LAYER, Demand
from baton.models.family import Family
from baton.placement.machine import GB
from baton.stages.runtime.spec import ReplicaSpec

VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "auto": 2}
SCALE_BYTES = 4  # for each row of a quantised matrix
PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")
CUDA_RUNTIME = GB  # a context, kernels and graphs
CPU_RUNTIME = {"ar": 3 * GB // 2, "diffusion": 2 * GB // 3, "acoustic": GB // 3}  # Python and its libraries
USUAL_CONTEXT = 32768  # an engine shortens a longer one to the memory that it has
# Of a pass, unless the configuration or the family sets them.
TOKENS, SEQUENCES = {"cpu": 2048, "cuda": 8192}, {"cpu": 64, "cuda": 256}
SPARE_TOKENS = 256  # an engine keeps one block of its cache empty, and rounds a sequence up to whole blocks
COMMON = "common"  # the group of weights that two stages hold


@dataclass(frozen=True)
class Budget:
    """In bytes. An engine on a GPU takes what is left over for its KV too."""

    weights: int
    kv: int
    activations: int
    vae: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def estimate(spec: ReplicaSpec, family: Family, workers: int) -> Budget:
    demand, size = family.demand(spec.stage), VALUE_BYTES[spec.dtype]
    weights = all_weight_bytes(spec, family) // workers - offloaded_bytes(spec, family, workers)
    vae = size * demand.vae_peak
    if spec.stage == "ar":
        engine = engine_settings(spec, family)
        sequences = _number(engine, "max_num_seqs", SEQUENCES[spec.device])
        states = 4 * demand.state * (sequences if spec.device == "cuda" else 1)  # a CUDA graph needs them all
        kv = _number(engine, "kv_cache_memory_bytes", 0) * workers
        kv = kv or context_of(spec, family) * _row_bytes(spec, family) + states
        logits = 3 * 4 * demand.vocabulary * sequences
        activations = logits + size * demand.token * pass_tokens_of(spec, family)
        vae = max(0, vae - activations)  # the encoder runs before the layers, in the same memory
    elif spec.stage == "diffusion":
        config = spec.config.diffusion
        kv = size * demand.row * config.pool_tokens
        activations = size * demand.token * max(config.step_tokens, demand.least_pass)  # a job is never split
        vae = size * _decoder_peak(demand, config.vae_tile)
    else:
        kv, activations = 0, size * demand.token * spec.config.acoustic.pass_frames
    runtime = CUDA_RUNTIME if spec.device == "cuda" else CPU_RUNTIME[spec.stage]
    return Budget(weights, kv // workers, activations, vae, runtime)


def engine_settings(spec: ReplicaSpec, family: Family) -> Mapping[str, Any]:
    """The family's engine options under the user's; none for a stage without an engine."""
    return {**family.engine_options().defaults, **spec.config.ar.engine} if spec.stage == "ar" else {}


def context_of(spec: ReplicaSpec, family: Family) -> int:
    """The tokens that an engine's cache is planned for."""
    asked = _number(engine_settings(spec, family), "max_model_len", 0)
    return asked if asked > 0 else min(family.demand("ar").context, USUAL_CONTEXT)


def pass_tokens_of(spec: ReplicaSpec, family: Family) -> int:
    return _number(engine_settings(spec, family), "max_num_batched_tokens", TOKENS[spec.device])


def cache_overhead(spec: ReplicaSpec, family: Family) -> int:
    """The bytes that an engine's cache needs beyond its budget to hold the whole context."""
    return SPARE_TOKENS * _row_bytes(spec, family) + 3 * 4 * family.demand("ar").state


def weight_bytes(spec: ReplicaSpec, family: Family) -> dict[str, int]:
    """Of each tensor that the stage holds. One that is stored in other than plain floats stays as it is."""
    demand, sizes = family.demand(spec.stage), {}
    is_quantised = spec.quantization or engine_settings(spec, family).get("quantization")
    for name in _held_by(spec.stage, family):
        shape, dtype = family.checkpoint.headers[name]
        if dtype not in PLAIN_FLOATS:
            bits = re.search(r"\d+", dtype)
            sizes[name] = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
        elif is_quantised and len(shape) == 2 and re.match(demand.quantised, name):
            sizes[name] = math.prod(shape) + SCALE_BYTES * shape[0]
        else:
            sizes[name] = math.prod(shape) * VALUE_BYTES[spec.dtype]
    return sizes


def all_weight_bytes(spec: ReplicaSpec, family: Family) -> int:
    return sum(weight_bytes(spec, family).values()) + family.demand(spec.stage).other_bytes


def offloaded_bytes(spec: ReplicaSpec, family: Family, workers: int) -> int:
    """What each worker of an engine on GPUs keeps in the host's memory, by `cpu_offload_gb`. Only layers go there."""
    asked = engine_settings(spec, family).get("cpu_offload_gb")
    if spec.device != "cuda" or not isinstance(asked, int | float) or asked <= 0:
        return 0
    layers = sum(size for name, size in weight_bytes(spec, family).items() if re.match(IN_A_LAYER, name))
    return min(int(asked * GB), (layers + family.demand("ar").other_bytes) // workers)


def common_tensors(family: Family) -> frozenset[str]:
    """The names of those that both stages of a model that draws hold."""
    return frozenset(_held_by("ar", family)) & frozenset(_held_by("diffusion", family) if family.painter else ())


def weight_groups(spec: ReplicaSpec, family: Family) -> dict[str, int]:
    """The bytes of each group of the stage's weights that it can share, by a name that others use for the same."""
    sizes = weight_bytes(spec, family)
    common = sum(sizes[name] for name in common_tensors(family))
    groups = {COMMON: common, spec.stage: all_weight_bytes(spec, family) - common}
    return {f"{spec.model} {group}": size for group, size in groups.items() if size}


def _held_by(stage: str, family: Family) -> list[str]:
    unread = re.compile(family.demand(stage).unread)
    return [name for name in family.checkpoint.headers if not unread.match(name)]


def _row_bytes(spec: ReplicaSpec, family: Family) -> int:
    is_fp8 = str(engine_settings(spec, family).get("kv_cache_dtype")).startswith("fp8")
    return family.demand("ar").row * (1 if is_fp8 else VALUE_BYTES[spec.dtype])


def _decoder_peak(demand: Demand, tile: int | None) -> int:
    if tile is None or tile >= demand.vae_side:
        return demand.vae_peak
    return max(demand.vae_peak * tile**2 // demand.vae_side**2, demand.vae_strips_peak)


def _number(engine: Mapping[str, object], name: str, default: int) -> int:
    """vLLM words the error for a value of the wrong kind."""
    return value if isinstance(value := engine.get(name), int) else default
