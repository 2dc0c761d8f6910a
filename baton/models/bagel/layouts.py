"""How BAGEL's first release and its fine-tunes lay out their files, and how each layout becomes the usual one."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from baton.errors import StartError
from baton.models.checkpoint import INDEX, Checkpoint

VAE_FILE = "ae.safetensors"
PARTS = ("llm_config", "vit_config")  # each is also a file


def repairs(checkpoint: Checkpoint, weight_files: Collection[str]) -> dict[str, str | None]:
    """A whole `config.json` in the place of one without sizes, and no index in the place of a wrong one."""
    config: dict[str, Any] = {}
    with suppress(StartError):  # the older one is not valid JSON
        config = checkpoint.config
    changes: dict[str, str | None] = {}
    has_parts = all(checkpoint.has(f"{part}.json") for part in PARTS)
    if has_parts and config.get("model_type") in (None, "bagel") and "llm_config" not in config:
        changes["config.json"] = json.dumps(_authors_config(checkpoint))
    elif config.get("model_type") != "bagel":
        return {}
    indexed, present = set(checkpoint.indexed_files), set(weight_files)
    if indexed and (VAE_FILE in present - indexed or (indexed - present and present - indexed)):
        changes[INDEX] = None
    return changes


def check_vae(checkpoint: Checkpoint) -> None:
    if checkpoint.has(VAE_FILE):
        return
    is_named = VAE_FILE in checkpoint.indexed_files
    if is_named or (checkpoint.shapes and not any(name.startswith("decoder.") for name in checkpoint.shapes)):
        raise StartError(
            f"This BAGEL checkpoint lacks {VAE_FILE}. Fine-tunes use the original: put that of "
            "ByteDance-Seed/BAGEL-7B-MoT, from the model hub, into a folder beside their other files"
        )


def _authors_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The configuration that the authors' code puts together from the two files and its own constants."""
    llm, vit = (checkpoint.read_json(f"{part}.json") for part in PARTS)
    if not {"image_size", "patch_size"} <= vit.keys():
        raise StartError("This BAGEL checkpoint's vit_config.json lacks image_size or patch_size")
    return {
        "architectures": ["BagelForConditionalGeneration"],
        "model_type": "bagel",
        "llm_config": llm | {"qk_norm": True, "tie_word_embeddings": False},
        "vit_config": vit,
        "vae_config": {"z_channels": 16, "downsample": 8},
        "latent_patch_size": 2,
        "vit_max_num_patch_per_side": vit["image_size"] // vit["patch_size"],
    }
