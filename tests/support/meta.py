"""Networks at their published sizes, without their memory."""

import json
import math
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model

from baton.config import StagesConfig
from baton.models.registry import open_family
from baton.stages.ar.engine import engine_arguments
from baton.stages.messages import ReplicaSpec


def write_hollow_safetensors(path, shapes):
    """A file of the right length that is all holes, but for its header."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)


@contextmanager
def engine_model(checkpoint):
    """The class that vLLM builds for the `ar` stage, on the meta device."""
    spec = ReplicaSpec("model", "ar", checkpoint.folder, StagesConfig(), "cpu", "bfloat16", 1, 1)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = engine_arguments(spec, open_family(checkpoint), Path(folder)).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            initialize_model_parallel()
            with torch.device("meta"):
                yield initialize_model(config)
        finally:
            cleanup_dist_env_and_memory()


def assert_asks_for(network, shapes, unread=0, padding=0):
    """The table has exactly these tensors. But for `unread` of their values, they and `padding` fill the network."""
    assert {name: slot.shape for name, slot in network.weight_table().slots.items()} == shapes
    held = sum(parameter.numel() for parameter in network.parameters())
    assert held == sum(map(math.prod, shapes.values())) - unread + padding


class Watch(TorchDispatchMode):
    """Records the devices that operations touch, and the shapes of matrix products."""

    def __init__(self):
        super().__init__()
        self.devices, self._products = set(), set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.devices |= {leaf.device.type for leaf in tree_leaves([arguments, result]) if torch.is_tensor(leaf)}
        if operation is torch.ops.aten.mm.default:
            self._products.add(result.shape)
        return result

    def rows(self, columns):
        """How many rows went through a projection of this width at a time."""
        return {shape[0] for shape in self._products if shape[1] == columns}
