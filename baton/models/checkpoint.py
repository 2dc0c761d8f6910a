"""A checkpoint's files: where they are, and what their headers say. Reads no weights."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from baton.errors import StartError

Shape = tuple[int, ...]

INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartError(f"Cannot read {self.folder / name}: {error}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.read_text(name))
        except ValueError as error:
            raise StartError(f"Cannot read {self.folder / name}: {error}") from None
        if not isinstance(content, dict):
            raise StartError(f"{self.folder / name} does not hold a JSON object")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`, or nothing for a checkpoint without one."""
        return self.read_json("config.json") if self.has("config.json") else {}

    @cached_property
    def chat_template(self) -> str:
        """Empty if there is none. Of several named ones, the one for tools."""
        if self.has("chat_template.jinja"):
            return self.read_text("chat_template.jinja")
        for name in filter(self.has, ("chat_template.json", "tokenizer_config.json")):
            if isinstance(template := self.read_json(name).get("chat_template"), list):
                named = {entry["name"]: entry["template"] for entry in template}
                return named.get("tool_use") or named.get("default", "")
            if template:
                return template
        return ""

    @property
    def indexed_files(self) -> list[str]:
        return sorted(set(self.read_json(INDEX).get("weight_map", {}).values())) if self.has(INDEX) else []

    @property
    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in self.indexed_files] or sorted(self.folder.glob("*.safetensors"))

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of every tensor, by name."""
        shapes: dict[str, Shape] = {}
        for path in self.weight_files:
            try:
                with safe_open(path, "numpy") as file:
                    shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
            except (OSError, SafetensorError) as error:
                raise StartError(f"Cannot read {path}: {error}") from None
        return shapes


def fetch_checkpoint(
    source: str, revision: str | None = None, extra_files: Callable[[Checkpoint], Sequence[str]] = lambda _: ()
) -> Checkpoint:
    """A folder as it is, or a hub model's configuration and one set of its weights."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return Checkpoint(folder.resolve())
    if not _may_be_on_hub(source):
        raise StartError(f"{source} is not a folder. Name a checkpoint's folder, or a hub id such as OWNER/MODEL")
    try:
        checkpoint = Checkpoint(_download(source, revision, SMALL_FILES))
        _download(source, revision, [*(checkpoint.indexed_files or ["*.safetensors"]), *extra_files(checkpoint)])
        if not checkpoint.weight_files:
            _download(source, revision, ["pytorch_model*.bin"])
    except (OSError, httpx.HTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise StartError(f"{source} is not a folder, and the model hub did not supply it: {reason}") from None
    return checkpoint


def _may_be_on_hub(source: str) -> bool:
    try:
        validate_repo_id(source)
    except ValueError:
        return False
    return not Path(source).exists()


def _download(source: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=["onnx/*"]))
    except IncompleteSnapshotError as error:
        # Offline, the cache may hold all that is needed and still not all that matches. The loader names a real gap.
        return Path(error.snapshot_path)
