"""vLLM's CPU worker, with a cache sized for a shared machine and faster matrix products."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  # adapts torch to a CPU, so it comes first

import psutil
import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase

from baton.kernels.cores import Cores
from baton.kernels.packed_linear import pack
from baton.models.nn.linear import Linear
from baton.processes import keep_returning_memory
from baton.vllm_cpu import CACHED_SEQUENCES
from baton.vllm_cpu.graphs import ReplayedForward, check_graph_inputs
from baton.vllm_cpu.layers import prefer_our_norms

SHARE_OF_FREE_MEMORY = 0.25
CACHED_RECORDINGS = 10  # in the place of CACHED_SEQUENCES: an encoder's keys give every sequence nearly its full length


class TorchCpuWorker(CPUWorker):
    def load_model(self, **options: Any) -> None:
        self._cores = Cores(torch.get_num_threads())
        prefer_our_norms()
        if self.model_config.is_hybrid:
            import_module("baton.vllm_cpu.delta_net")
        if self.model_config.is_encoder_decoder:
            import_module("baton.vllm_cpu.sound_encoder")
        super().load_model(**options)
        model, state = self.model_runner.model, self.model_runner.model_state
        if "holder" not in self.load_config.model_loader_extra_config:  # packing would copy shared weights
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(_pack_weight, model.modules()))
        if not type(state).__module__.startswith("vllm."):
            model.register_forward_pre_hook(partial(check_graph_inputs, state), with_kwargs=True)
        elif self._can_replay():
            model.forward = ReplayedForward(model.forward)

    def _can_replay(self) -> bool:
        """Whether it decodes, and does so without choosing its work in Python at each step."""
        config = self.model_config
        return config.runner_type == "generate" and not (config.is_hybrid or config.is_moe or self.lora_config)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        keep_returning_memory()
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        with self._cores.working() if scheduler_output.total_num_scheduled_tokens else nullcontext():
            return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._cores.working():
            return super().sample_tokens(grammar_output)

    def determine_available_memory(self) -> int:
        """The cache's bytes. By default, room for a few sequences of full length, within a share of the free memory."""
        if self.cache_config.kv_cache_memory_bytes is None:
            layers = self.model_runner.get_kv_cache_layer_configs().values()
            sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
            count = CACHED_RECORDINGS if self.model_config.is_encoder_decoder else CACHED_SEQUENCES
            return min(count * sequence, int(SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available))
        return super().determine_available_memory()


def _pack_weight(layer: Any) -> None:
    """Packs a layer's weight for faster products. `cpu_linear` is where vLLM keeps a layer's choice of CPU kernel."""
    if isinstance(layer, Linear):
        layer.pack_weight()
    packed = pack(layer.weight) if hasattr(layer, "cpu_linear") else None
    if not packed:
        return
    layer.cpu_linear = lambda rows, weight, bias: packed(rows, bias)
    if isinstance(layer, LinearBase):  # an output head's weight may also be the embedding table
        layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
