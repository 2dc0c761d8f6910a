"""A checkpoint's folder as links to its files: without the rivals of a chosen file, or with a family's repairs."""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from baton.errors import StartError
from baton.folders import private_folder
from baton.models.checkpoint import INDEX, Checkpoint


def rivals_of(chosen: str, checkpoint: Checkpoint, tensors_by_file: Mapping[str, Collection[str]]) -> set[str]:
    """The files to leave out. To choose one shard of an index is to choose them all."""
    if chosen not in tensors_by_file:
        raise StartError(f"{checkpoint.folder} has no readable file of weights called {chosen}")
    kept = checkpoint.indexed_files if chosen in checkpoint.indexed_files else [chosen]
    held = {name for file in kept for name in tensors_by_file.get(file, ())}
    rivals = {file for file, names in tensors_by_file.items() if file not in kept and held.intersection(names)}
    return rivals if chosen in checkpoint.indexed_files else rivals | {INDEX}


def view_of(folder: Path, names: Collection[str], written: Mapping[str, str]) -> Path:
    """A folder of links to these entries of `folder`, which need not be there yet, and of files with these texts.

    All who ask get the same one.
    """
    key = hashlib.sha256(repr((folder, sorted(names), written)).encode()).hexdigest()[:16]
    view = private_folder() / f"checkpoint-{key}"
    view.mkdir(exist_ok=True)
    for name in names:
        with suppress(FileExistsError):
            (view / name).symlink_to(folder / name)
    for name, text in written.items():
        (partial := view.with_suffix(f".{os.getpid()}")).write_text(text)
        partial.replace(view / name)
    return view
