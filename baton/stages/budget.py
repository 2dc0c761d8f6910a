"""Estimates the memory of one worker of a stage, from the checkpoint's headers and the configuration."""

import math
import re
from dataclasses import astuple, dataclass

from baton.models.demand import Demand
from baton.models.family import Family
from baton.stages.machine import GB
from baton.stages.spec import ReplicaSpec

VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "auto": 2}
PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")
CUDA_RUNTIME = GB  # a context, kernels and graphs
CPU_RUNTIME = {"ar": 3 * GB // 2, "diffusion": 2 * GB // 3, "acoustic": GB // 3}  # Python and its libraries
USUAL_CONTEXT = 32768  # an engine shortens a longer one to the memory that it has
# Of a pass, unless the configuration or the family sets them: ours for a CPU, and vLLM's for a GPU.
TOKENS, SEQUENCES = {"cpu": 2048, "cuda": 8192}, {"cpu": 64, "cuda": 256}
QUANTISABLE = r"(?!.*(acoustic|audio_tokenizer|gen_vae)).*(layers|blocks|refiner)\.\d+\."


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
    engine = {**family.engine_options().defaults, **spec.config.ar.engine} if spec.stage == "ar" else {}
    weights = _weight_bytes(family, demand, size, is_quantised=spec.in_fp8 or bool(engine.get("quantization")))
    if spec.stage == "ar":
        asked = engine.get("max_model_len")
        context = asked if isinstance(asked, int) and asked > 0 else min(demand.context, USUAL_CONTEXT)
        row = demand.row * (1 if str(engine.get("kv_cache_dtype")).startswith("fp8") else size)
        sequences = _number(engine, "max_num_seqs", SEQUENCES[spec.device])
        states = 4 * demand.state * (sequences if spec.device == "cuda" else 1)  # a CUDA graph needs them all
        kv = _number(engine, "kv_cache_memory_bytes", 0) * workers or context * row + states
        logits = 3 * 4 * demand.vocabulary * sequences
        activations = logits + size * demand.token * _number(engine, "max_num_batched_tokens", TOKENS[spec.device])
    elif spec.stage == "diffusion":
        kv = size * demand.row * spec.config.diffusion.pool_tokens
        activations = size * demand.token * spec.config.diffusion.step_tokens
    else:
        kv, activations = 0, size * demand.token * spec.config.acoustic.pass_frames
    runtime = CUDA_RUNTIME if spec.device == "cuda" else CPU_RUNTIME[spec.stage]
    return Budget(weights // workers, kv // workers, activations, size * demand.vae_peak, runtime)


def _weight_bytes(family: Family, demand: Demand, size: int, is_quantised: bool) -> int:
    """Tensors that are stored in other than plain floats stay as they are."""
    total = demand.other_bytes
    for name, (shape, dtype) in family.checkpoint.headers.items():
        if re.match(demand.unread, name):
            continue
        if dtype not in PLAIN_FLOATS:
            total += math.prod(shape) * int([*re.findall(r"\d+", dtype), 8][0]) // 8
        else:
            total += math.prod(shape) * (1 if is_quantised and len(shape) > 1 and re.match(QUANTISABLE, name) else size)
    return total


def _number(engine: dict[str, object], name: str, default: int) -> int:
    """vLLM words the error for a value of the wrong kind."""
    return value if isinstance(value := engine.get(name), int) else default
