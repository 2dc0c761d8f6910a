"""Estimates the memory of one worker of a stage, from the checkpoint's headers and the configuration."""

import math
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from baton.models.family import Family
from baton.stages.runtime.spec import ReplicaSpec

GB = 1 << 30
VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "auto": 2}
SCALE_BYTES = 4  # for each row of a quantised matrix
PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")
CUDA_RUNTIME = GB  # a context, kernels and graphs
COMMON = "common"  # the group of weights that two stages hold


@dataclass(frozen=True)
class Budget:
    """The bytes that one worker needs, by their use."""

    weights: int
    kv: int = 0
    activations: int = 0
    vae: int = 0
    runtime: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


class Memory:
    """Tells the planner about one worker's memory. This counts weights and libraries, and a subclass adds the rest."""

    cpu_runtime = GB // 3  # Python and its libraries
    takes_spare = False  # whether it makes a cache of the memory that its device has to spare
    ways_to_split: tuple[str, ...] = ()  # advice for when it is too large for any one GPU

    def __init__(self, spec: ReplicaSpec, family: Family) -> None:
        self.spec, self.family, self.demand = spec, family, family.demand(spec.stage)
        self.value_bytes = VALUE_BYTES[spec.dtype]
        self.is_quantised = bool(spec.quantization)

    def budget(self) -> Budget:
        weights = self.weight_bytes() // self.spec.section.count_workers() - self.offloaded_bytes()
        return Budget(weights, runtime=CUDA_RUNTIME if self.spec.device == "cuda" else self.cpu_runtime)

    def offloaded_bytes(self) -> int:
        """The weights that a worker on a GPU keeps in the host's memory."""
        return 0

    def open_limits(self) -> dict[str, tuple[int, int]]:
        """The usual and the least value of each dotted key that the planner may lower, the most valuable first."""
        return {}

    def ways_to_save(self) -> list[str]:
        """Advice for when the models do not fit."""
        return []

    def options_on_gpu(self, spare: int, gpu_memory: int, is_alone: bool) -> Mapping[str, Any]:
        """The `memory_options` that keep a worker within its budget and `spare` more bytes."""
        return {}

    def options_on_full_host(self) -> Mapping[str, Any]:
        """The `memory_options` that keep a worker on a CPU within its budget."""
        return {}

    def tensor_bytes(self) -> dict[str, int]:
        """The size of each tensor that the stage holds. One that is stored in other than plain floats stays so."""
        sizes = {}
        for name in _held_by(self.spec.stage, self.family):
            shape, dtype = self.family.checkpoint.headers[name]
            if dtype not in PLAIN_FLOATS:
                bits = re.search(r"\d+", dtype)
                sizes[name] = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
            elif self.is_quantised and len(shape) == 2 and re.match(self.demand.quantised, name):
                sizes[name] = math.prod(shape) + SCALE_BYTES * shape[0]
            else:
                sizes[name] = math.prod(shape) * self.value_bytes
        return sizes

    def weight_bytes(self) -> int:
        return sum(self.tensor_bytes().values()) + self.demand.other_bytes

    def weight_groups(self) -> dict[str, int]:
        """The size of each group of weights that the stage can share, under the name that other stages have for it."""
        sizes = self.tensor_bytes()
        common = sum(sizes[name] for name in common_tensors(self.spec, self.family))
        groups = {COMMON: common, self.spec.stage: self.weight_bytes() - common}
        return {f"{self.spec.model} {group}": size for group, size in groups.items() if size}


def common_tensors(spec: ReplicaSpec, family: Family) -> set[str]:
    """The names of the stage's tensors that a partner holds too. Only partners are sure to have one number type."""
    of_partners = {name for partner in spec.partners for name in _held_by(partner.stage, family)}
    return of_partners.intersection(_held_by(spec.stage, family))


def _held_by(stage: str, family: Family) -> list[str]:
    unread = re.compile(family.demand(stage).unread)
    return [name for name in family.checkpoint.headers if not unread.match(name)]
