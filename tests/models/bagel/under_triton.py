"""An edit whose contexts are prefilled by vLLM's Triton attention, interpreted. It takes over its process."""

import os
from dataclasses import replace

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from baton.bench.inline import Inline
from baton.models.size import SizeWish
from baton.vllm_cpu.platform import TorchCpuPlatform
from tests.support.cases import assert_same_image, case_of, data_url
from tests.support.meta import stage_spec
from tests.support.servers import BAGEL

torch.cuda.get_device_capability = lambda *_: (9, 0)
TorchCpuPlatform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()

case = case_of("bagel", "edit")
body, [source], expected = case.content["body"], case.content["files"]["image"], case.content["expect"]["image"]
specs = (replace(stage_spec(BAGEL, stage), dtype="float32") for stage in ("ar", "diffusion"))
inline = Inline(*specs, is_plain=False)
layers = inline._engine.vllm_config.compilation_config.static_forward_context.values()
assert {layer.attn_backend.get_name() for layer in layers} == {"TRITON_ATTN"}
with torch.inference_mode():
    drawn = inline.draw([case.file(source), body["prompt"]], body, SizeWish())
assert_same_image(data_url(drawn), data_url(case.file(expected)))
os._exit(0)
