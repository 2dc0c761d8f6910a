"""The memory of one of an engine's workers, and the options of vLLM's that keep it within the plan."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from baton.errors import StartError
from baton.models.demand import IN_A_LAYER
from baton.models.family import Family
from baton.stages.memory import GB, Budget, Memory
from baton.stages.runtime.spec import ReplicaSpec

USUAL_CONTEXT = 32768  # an engine shortens a longer one to the memory that it has
# The limits of a pass, unless the configuration or the family sets them.
TOKENS, SEQUENCES = {"cpu": 2048, "cuda": 8192}, {"cpu": 64, "cuda": 256}
SPARE_TOKENS = 256  # an engine keeps one block of its cache empty, and rounds a sequence up to whole blocks
CUDA_CONTEXT = 6 * GB // 10  # which a process has before vLLM begins to count
MOST_HEADROOM = 4 * GB  # that an engine which does not measure keeps free, as its activations are an estimate
CACHE_OPTIONS = {"max_model_len", "kv_cache_memory_bytes", "num_gpu_blocks_override"}


def may_read_prompts_whole(spec: ReplicaSpec, family: Family) -> bool:
    """Whether a pass may have to hold a whole context, as an encoder's does."""
    asked = spec.section.engine
    is_pooling = "embed" in family.engine_tasks or asked.get("runner") == "pooling"
    return is_pooling or asked.get("enable_chunked_prefill") is False


class EngineMemory(Memory):
    cpu_runtime = 3 * GB // 2
    takes_spare = True
    ways_to_split = ("tensor_parallel_size in its engine options, over several GPUs",)

    def __init__(self, spec: ReplicaSpec, family: Family) -> None:
        super().__init__(spec, family)
        self._asked, self._workers = spec.section.engine, spec.section.count_workers()
        self._options = {**family.engine_options().defaults, **self._asked}
        self.is_quantised |= bool(self._options.get("quantization"))
        is_fp8 = str(self._options.get("kv_cache_dtype")).startswith("fp8")
        self._row_bytes = self.demand.row * (1 if is_fp8 else self.value_bytes)
        self._context = self._number("max_model_len", min(self.demand.context, USUAL_CONTEXT))
        self._reads_whole = may_read_prompts_whole(spec, family)
        usual_pass = max(TOKENS[spec.device], self._context if self._reads_whole else 0)
        self._pass_tokens = self._number("max_num_batched_tokens", usual_pass)

    def budget(self) -> Budget:
        demand, sequences = self.demand, self._number("max_num_seqs", SEQUENCES[self.spec.device])
        states = 4 * demand.state * (sequences if self.spec.device == "cuda" else 1)  # a CUDA graph needs them all
        kv = self._number("kv_cache_memory_bytes", (self._context * self._row_bytes + states) // self._workers)
        logits = 3 * 4 * demand.vocabulary * sequences
        activations = logits + self.value_bytes * demand.token * self._pass_tokens
        vae = max(0, self.value_bytes * demand.vae_peak - activations)  # it runs before the layers, in the same memory
        return replace(super().budget(), kv=kv, activations=activations, vae=vae)

    def offloaded_bytes(self) -> int:
        asked = self._options.get("cpu_offload_gb")
        if self.spec.device != "cuda" or not isinstance(asked, int | float) or asked <= 0:
            return 0
        layers = sum(size for name, size in self.tensor_bytes().items() if re.match(IN_A_LAYER, name))
        return min(int(asked * GB), (layers + self.demand.other_bytes) // self._workers)  # vLLM offloads only layers

    def open_limits(self) -> dict[str, tuple[int, int]]:
        limits = {}
        if not CACHE_OPTIONS & self._asked.keys():
            limits["engine.max_model_len"] = self._context, self.demand.least_context
        if "max_num_batched_tokens" not in self._asked and not self._reads_whole:
            limits["engine.max_num_batched_tokens"] = self._pass_tokens, self.demand.least_pass
        return limits

    def ways_to_save(self) -> list[str]:
        return ["a lower max_model_len in the engine options"]

    def options_on_gpu(self, spare: int, gpu_memory: int, is_alone: bool) -> Mapping[str, Any]:
        """Lets an engine that is alone measure the room for its cache, and tells any other the size.

        It would count whatever its neighbours took meanwhile as its own, and weights that it borrows as nobody's.
        """
        budget, asked_share = self.budget(), self._asked.get("gpu_memory_utilization")
        if is_alone:
            share = (budget.total + spare - CUDA_CONTEXT) / gpu_memory
            return {} if "gpu_memory_utilization" in self._asked else {"gpu_memory_utilization": share}
        most_share = (budget.total + spare) / gpu_memory
        if not isinstance(asked_share, int | float):
            more_cache = spare - min(spare // 2, MOST_HEADROOM)
        elif asked_share <= most_share:
            more_cache = int(asked_share * gpu_memory) - budget.total
        else:
            raise StartError(
                f"{self.spec.model}: its engine shares a GPU, so gpu_memory_utilization can be at most "
                f"{math.floor(100 * most_share) / 100}. Leave it out"
            )
        cache = self._asked.get("kv_cache_memory_bytes") or budget.kv + max(more_cache, self._cache_overhead())
        return {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.01}  # vLLM checks that this share is free

    def options_on_full_host(self) -> Mapping[str, Any]:
        if "kv_cache_memory_bytes" in self._asked:
            return {}
        return {"kv_cache_memory_bytes": self.budget().kv + self._cache_overhead()}

    def _cache_overhead(self) -> int:
        """The bytes that a worker's cache needs beyond its budget to hold the whole context."""
        return (SPARE_TOKENS * self._row_bytes + 3 * 4 * self.demand.state) // self._workers

    def _number(self, name: str, default: int) -> int:
        """An option's value, if it is a positive number. vLLM words the error for a wrong one."""
        value = self._options.get(name)
        return value if isinstance(value, int) and value > 0 else default
