"""The names of the VAE's tensors in BAGEL's `ae.safetensors`, which is FLUX's own file."""

import re
from typing import Any

from baton.models.weights import Slot


def flux_slots(half: Any) -> dict[str, Slot]:
    """The slots of either half, under the names that FLUX's own `ae.safetensors` uses."""
    prefix, levels = ("decoder.", len(half.up_blocks)) if hasattr(half, "up_blocks") else ("encoder.", 0)
    slots = {}
    for name, parameter in half.named_parameters():
        is_projection = parameter.ndim == 2  # FLUX stores the attention's projections as 1x1 convolutions
        slots[prefix + _flux_name(name, levels)] = Slot.of(parameter[..., None, None] if is_projection else parameter)
    return slots


_RENAMES = {
    r"down_blocks": "down",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"resnets": "block",
    r"(up|down)samplers\.0": r"\1sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
}


def _flux_name(name: str, levels: int) -> str:
    name = re.sub(r"up_blocks\.(\d+)", lambda level: f"up.{levels - 1 - int(level[1])}", name)
    for ours, theirs in _RENAMES.items():
        name = re.sub(ours, theirs, name)
    return name
