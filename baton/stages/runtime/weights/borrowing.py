"""Gives a model its weights from shared blocks, and fills any block that no replica has filled yet.

A stage has up to two blocks: one of the tensors that both of the model's stages hold, and one of its own.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.weights import read_tensors
from baton.stages.memory import COMMON, common_tensors
from baton.stages.runtime.locks import named_lock
from baton.stages.runtime.spec import ReplicaSpec
from baton.stages.runtime.weights.blocks import open_block
from baton.stages.runtime.weights.lease import Lease

ALIGNMENT = 512  # of each tensor in a block, as from CUDA's own allocator


@dataclass(frozen=True)
class Borrower:
    model: Any  # a module whose large weights are on the meta device
    lease: Lease
    device: torch.device

    def borrow_all(
        self, stage: str, load: Callable[[], object], checkpoint: Checkpoint, common: Collection[str]
    ) -> None:
        """Maps both blocks. `load` fills the stage's own, and `common` names the tensors that both stages hold."""
        names = _distinct_names(self.model)
        common_names = self._keyed_by_source(names, common) if common else {}

        def load_common() -> None:
            self.model.weight_table().fill(common, read_tensors(checkpoint, common))

        self._borrow(COMMON, common_names, load_common)
        self._borrow(stage, {name: name for name in sorted({*names} - {*common_names.values()})}, load)

    def _keyed_by_source(self, names: Collection[str], common: Collection[str]) -> dict[str, str]:
        """This model's names for its common weights, by keys that both stages agree on: what each is loaded from.

        The scales of a fused projection have a key such as "gate_proj.weight#1 up_proj.weight#1".
        """
        state = self.model.state_dict(keep_vars=True)
        owners = {state[name].untyped_storage(): name for name in names}
        sources = defaultdict(list)
        for source, slot in self.model.weight_table().slots.items():
            for index, written in enumerate(slot.writes_to if source in common else ()):
                sources[owners[written.untyped_storage()]].append(f"{source}#{index}")
        return {" ".join(parts): name for name, parts in sources.items()}

    @torch.no_grad()
    def _borrow(self, group: str, names: Mapping[str, str], load: Callable[[], object]) -> None:
        """Maps one block into the model. Replicas take turns, so that the first loads it and the rest find it whole."""
        state = self.model.state_dict(keep_vars=True)
        layout = {key: state[names[key]] for key in sorted(names) if state[names[key]].numel()}
        if not layout:
            return
        description = repr([(key, tensor.shape, tensor.dtype) for key, tensor in layout.items()])
        block_name = f"{group}-{hashlib.sha256(description.encode()).hexdigest()[:16]}"
        with named_lock(f"{self.lease.address}-{block_name}"):
            held = self.lease.take(block_name)
            block = open_block(self.device, sum(map(_aligned_bytes, layout.values())), held)
            views, offset = {}, 0
            for key, tensor in layout.items():
                views[names[key]] = block.bytes_at(offset, tensor.nbytes).view(tensor.dtype).view(tensor.shape)
                offset += _aligned_bytes(tensor)
            _materialise(self.model, views)
            if held is None:
                load()
                if added := self.model.state_dict().keys() - state.keys():
                    raise StartError(f"Loading adds {min(added)}, which cannot be shared: set share_weights: false")
                self._store(views)
                self.lease.give(block_name, block.descriptor)
        self._adopt(views)

    def _store(self, views: Mapping[str, Tensor]) -> None:
        """Copies into the block what was not loaded straight into it."""
        state = self.model.state_dict()
        for name, view in views.items():
            if state[name].data_ptr() != view.data_ptr():
                view.copy_(state[name])
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _adopt(self, views: Mapping[str, Tensor]) -> None:
        """Updates tensors that have memory of their own: a matrix moves to its view, a vector or buffer copies it."""
        state = self.model.state_dict(keep_vars=True)
        for name, view in views.items():
            tensor = state[name]
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor.device == view.device:
                tensor.data = view
            elif tensor.data_ptr() != view.data_ptr():
                tensor.copy_(view)


def load_network(spec: ReplicaSpec, family: Family) -> Any:
    """Loads a second stage's network, named as "module:class", with weights of its own or with shared ones."""
    kind, checkpoint = spec.import_class(family), family.checkpoint
    device, dtype = torch.device(spec.device), getattr(torch, spec.dtype)
    if not spec.holder:
        return kind.load(checkpoint, device, dtype, spec.quantization)
    network = kind.outline(checkpoint).allocate(torch.device("meta"), dtype, spec.quantization)
    network.weight_table().verify(checkpoint.shapes)
    common = common_tensors(spec, family)

    def load_own() -> None:
        fill_own(network, checkpoint, common)
        network.prepare()

    Borrower(network, Lease(spec.holder), device).borrow_all(spec.stage, load_own, checkpoint, common)
    return network


def fill_own(model: Any, checkpoint: Checkpoint, common: Collection[str]) -> None:
    """Loads all of a model's table but the common tensors, which another replica may be using."""
    table = model.weight_table()
    own = table.slots.keys() - common
    table.fill(own, read_tensors(checkpoint, own))


def with_memory(parameter: Any, memory: Tensor) -> Any:
    """A parameter of the same class and with the same attributes, such as vLLM's loader, on other memory."""
    replacement = memory.as_subclass(type(parameter))
    replacement.__dict__.update(parameter.__dict__)
    return replacement


def _distinct_names(model: nn.Module) -> list[str]:
    """The names of a model's parameters and persistent buffers. A tied tensor is listed once, by its first name."""
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), name)
    return list(first.values())


def _materialise(model: nn.Module, views: Mapping[str, Tensor]) -> None:
    """Puts each view in the place of its tensor, if that is on the meta device, and of all that are tied to it."""
    state = model.state_dict(keep_vars=True)
    replacements = {id(state[name]): with_memory(state[name], views[name]) for name in views if state[name].is_meta}
    for name, tensor in state.items():
        if id(tensor) in replacements:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, replacements[id(tensor)])


def _aligned_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT
