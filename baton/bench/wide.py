"""A checkpoint of the published width, with few layers and random weights, made from a family's miniature."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

from safetensors.torch import save_file

from baton.models.checkpoint import INDEX
from baton.models.nn.network import random_weight
from baton.stages.ar.config import ArConfig
from baton.stages.ar.engine.outline import engine_model
from baton.stages.kinds import ENGINE
from baton.stages.runtime.spec import ReplicaSpec

FILE = "model.safetensors"


def write_wide(miniature: Path, folder: Path) -> None:
    """Writes the wide checkpoint, with exactly the tensors that its stages ask for."""
    shutil.copytree(miniature, folder, dirs_exist_ok=True)
    spec = ReplicaSpec("wide", ENGINE, ArConfig(), folder, "cpu", "bfloat16", 1)
    resolve_name(str(spec.open_family().workloads.widen))(folder)
    family = spec.open_family()
    slots = resolve_name(str(family.painter or family.vocoder)).outline(family.checkpoint).weight_table().slots
    with engine_model(spec) as model:
        slots |= model.weight_table().slots
    for file in (*family.checkpoint.weight_files, folder / INDEX):
        file.unlink(missing_ok=True)
    tensors = {name: random_weight(slot.shape) for name, slot in slots.items()}
    for part in family.checkpoint.components:
        own = [name for name in tensors if name.startswith(f"{part}.")]
        save_file({name.removeprefix(f"{part}."): tensors.pop(name) for name in own}, folder / part / FILE)
    save_file(tensors, folder / FILE)
