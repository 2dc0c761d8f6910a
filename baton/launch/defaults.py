"""The models that are served when none is named: small enough for a laptop, and able to use every route."""

from typing import Any

from baton.config import Config
from baton.placement.groups import node_of
from baton.placement.machine import Machine

# The checkpoint names no temperature, and at 1 so small a model rambles.
CHAT: dict[str, Any] = {"override_generation_config": {"temperature": 0.4}}
# Splitting makes a picture 17 views, which takes a CPU most of a minute.
CHAT_ON_CPU = {"mm_processor_kwargs": {"do_image_splitting": False}, "kv_cache_memory_bytes": 400 << 20}


def default_models(config: Config) -> list[dict[str, Any]]:
    group = config.cluster.group_of("chat/ar", "ar")
    has_gpus = Machine.here().gpus or (group and node_of(config.cluster.groups[group]).gpus)
    on_cpu = config.device == "cpu" or not has_gpus
    # It is quick enough on a CPU, and leaves even a small GPU to the chat.
    shapes = {stage: {"device": "cpu"} for stage in ("ar", "diffusion") if config.device == "auto"}
    return [
        {
            "name": "chat",
            "source": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "optional": True,
            "stages": {"ar": {"engine": CHAT | (CHAT_ON_CPU if on_cpu else {})}},
        },
        {"source": "shapes", "options": {"native_size": True}, "stages": shapes},
        {"name": "speech", "source": "rhasspy/piper-voices/en/en_US/ljspeech/medium", "optional": True},
    ]
