"""Prints what vLLM makes of Baton's engine options on each common card, on a machine without CUDA's compiler.

It takes over its process, in which vLLM runs its CUDA platform on a mocked NVML and without its compiled kernels.
Its arguments are a scratch folder, and NAME=FOLDER for each model.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pynvml
import pytest
import torch

from baton.config import Config
from baton.launch.models import find_models
from baton.placement.machine import CARDS, Machine
from baton.placement.plan import on_machine
from baton.stages.runtime.environment import environment
from tests.support.gpus import COMMON_CARDS, mock_nvml

patch, scratch = pytest.MonkeyPatch(), Path(sys.argv[1])
os.environ.update(BATON_ENGINE_DEVICE="cuda", CUDA_HOME=str(scratch), VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
os.environ.pop("TRITON_INTERPRET", None)
for kernels in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{kernels}"] = MagicMock()
for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
    setattr(torch.ops._C, question, lambda capability: False)


def engine_config(folder):
    from vllm.usage.usage_lib import UsageContext

    from baton.kv_transfer.connector import transfer_config
    from baton.stages.ar.engine.arguments import engine_arguments

    config = Config(models=[{"source": folder, "quantization": "int8"}], check=False)
    [model] = on_machine(find_models(config, scratch, None), config, Machine.here(), lambda _: None)
    spec, family = model.stages[0].spec.in_slot(model.stages[0].slots[0]), model.family
    os.environ.update(environment(spec))
    transfer = transfer_config("ipc://unused", family.exported_layers) if family.painter else None
    return engine_arguments(spec, family, scratch, transfer).create_engine_config(UsageContext.OPENAI_API_SERVER)


def choices(config):
    """The back end that Baton's engine takes; that vLLM takes of those that are left; and that it would alone."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.selector import AttentionSelectorConfig

    def backend(selected):
        return current_platform.get_attn_backend_cls(selected, needs).rpartition(".")[2]

    model = config.model_config
    needs = AttentionSelectorConfig(
        model.get_head_size(), model.dtype, "auto", None, use_mm_prefix=model.is_mm_prefix_lm
    )
    with set_current_vllm_config(config), patch.context() as stock:
        found = {"ours": backend(config.attention_config.backend), "left": backend(None)}
        stock.setattr(registry, "_ATTN_OVERRIDES", {})
        return found | {"stock": backend(None), "sequences": config.scheduler_config.max_num_seqs}


def on_card(card):
    from vllm.third_party import pynvml as vllms_nvml

    for nvml in (pynvml, vllms_nvml):
        mock_nvml(patch, nvml, card)
    from vllm.platforms import current_platform

    current_platform.get_device_capability.cache_clear()
    assert tuple(current_platform.get_device_capability()) == CARDS[card].capability
    return {name: choices(engine_config(folder)) for name, folder in (one.split("=") for one in sys.argv[2:])}


print(json.dumps({card: on_card(card) for card in COMMON_CARDS}))
