"""A checkpoint's files: where they are, and what their headers say. Reads no weights."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from baton.errors import StartError

Shape = tuple[int, ...]

INDEX = "model.safetensors.index.json"


def one_copy(names: list[str]) -> list[str]:
    """Some checkpoints have their weights twice: in the layout of transformers, and in Mistral's."""
    return [name for name in names if not (name.startswith("consolidated") and "model.safetensors" in names)]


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
        names = self.indexed_files or one_copy(sorted(path.name for path in self.folder.glob("*.safetensors")))
        return [self.folder / name for name in names]

    @cached_property
    def headers(self) -> dict[str, tuple[Shape, str]]:
        """The shape and stored type of every tensor, by name."""
        headers = {}
        for path in self.weight_files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        tensor = file.get_slice(name)
                        headers[name] = (tuple(tensor.get_shape()), tensor.get_dtype())
            except (OSError, SafetensorError) as error:
                raise StartError(f"Cannot read {path}: {error}") from None
        return headers

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for name, (shape, _) in self.headers.items()}
