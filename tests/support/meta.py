"""Networks at their published sizes, without their memory."""

import math
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.models.checkpoint import Checkpoint
from baton.models.hub.source import write_hollow
from baton.models.registry import open_family
from baton.stages.ar.engine import outline
from baton.stages.kinds import kinds_of
from baton.stages.runtime.spec import ReplicaSpec


def write_hollow_safetensors(path, shapes):
    """A file of the right length that is all holes, but for its header."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    write_hollow(path, header)


def stage_spec(folder, stage="ar", quantization=None, **options):
    kinds = kinds_of(open_family(Checkpoint(folder), options))
    kind, callers = kinds[stage], tuple(one for one in kinds.values() if kinds[stage] in one.calls)
    spec = ReplicaSpec("model", kind, kind.section(), folder, "cpu", "bfloat16", 1, options, callers)
    return replace(spec, quantization=quantization)


def engine_model(checkpoint, **options):
    return outline.engine_model(stage_spec(checkpoint.folder, **options))


def assert_asks_for(network, shapes, unread=0, padding=0):
    """The table has exactly these tensors. But for `unread` of their values, they and `padding` fill the network."""
    assert {name: slot.shape for name, slot in network.weight_table().slots.items()} == shapes
    held = sum(parameter.numel() for parameter in network.parameters())
    assert held == sum(map(math.prod, shapes.values())) - unread + padding


class Watch(TorchDispatchMode):
    """Records operations, their devices, the largest tensor that they make, and the shapes of products."""

    def __init__(self):
        super().__init__()
        self.operations, self.devices, self._products, self.largest_new = set(), set(), set(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.devices |= {leaf.device.type for leaf in tree_leaves([arguments, result]) if torch.is_tensor(leaf)}
        self.operations.add(operation.overloadpacket.__name__)
        if not operation.is_view:
            self.largest_new = max(
                [self.largest_new, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))]
            )
        if operation is torch.ops.aten.mm.default:
            self._products.add(result.shape)
        return result

    def rows(self, columns):
        """How many rows went through a projection of this width at a time."""
        return {shape[0] for shape in self._products if shape[1] == columns}
