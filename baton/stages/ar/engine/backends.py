"""Keeps vLLM from choosing an attention back end that this machine cannot build.

vLLM ranks FlashInfer high on every GPU, without asking whether its kernels can be compiled. Where they cannot, its back
ends are replaced by one that suits nothing, and vLLM takes the next in its order.
"""

from typing import Any

from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


class Unbuildable:
    @classmethod
    def validate_configuration(cls, *_: Any, **__: Any) -> list[str]:
        return ["it needs nvcc and ninja on the path"]


def rule_out_what_cannot_be_built() -> None:
    if has_flashinfer():
        return
    for backend in AttentionBackendEnum:
        if "FLASHINFER" in backend.name:
            register_backend(backend, f"{__name__}.{Unbuildable.__name__}")
