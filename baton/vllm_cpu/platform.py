"""The platform class, which vLLM finds through its plug-in entry point."""

from pkgutil import resolve_name
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from baton.vllm_private import REPLACED_KERNELS


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # compiling would need a C++ compiler

    @classmethod
    def import_kernels(cls) -> None:
        """Stubs the kernel with which the worker binds memory to a NUMA node, as the CUDA wheel has no CPU kernels."""
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):
            torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
            torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """Declines vLLM's runner for CPUs, which refuses a model's own per-request state."""
        return False

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Makes attention a plain call, since nothing is compiled."""
        return False

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Replaces Triton kernels by array operations. Triton's interpreter runs the rest: correctly, but slowly."""
        from vllm.triton_utils.dispatcher import register_kernels

        register_kernels({kernel: resolve_name(f"{__package__}.{ours}") for kernel, ours in REPLACED_KERNELS.items()})

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
        needs = attn_selector_config
        if needs.use_mla or needs.use_sparse or needs.has_sink:
            raise ValueError("This model's kind of attention (latent, sparse or with sinks) needs a GPU")
        if needs.kv_cache_dtype not in (None, "auto"):
            raise ValueError(f"The engine option kv_cache_dtype={needs.kv_cache_dtype} needs a GPU")
        return "baton.vllm_cpu.attention.SdpaBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        if config.speculative_config is not None:
            raise ValueError("The engine option speculative_config needs a GPU")
        config.scheduler_config.async_scheduling = False
        if config.model_config is not None and config.model_config.is_mm_prefix_lm:
            config.scheduler_config.disable_chunked_mm_input = True
        config.parallel_config.worker_cls = "baton.vllm_cpu.worker.TorchCpuWorker"
        config.compilation_config.cudagraph_capture_sizes = []
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
