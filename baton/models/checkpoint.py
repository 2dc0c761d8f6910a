"""A checkpoint's files: where they are, and what their headers say. Reads no weights."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from baton.errors import StartError

Shape = tuple[int, ...]

INDEX, DIFFUSERS_INDEX = "model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"
PIPELINE_INDEX = "model_index.json"  # of a checkpoint in diffusers' layout, which has a folder for each component
COMPANIONS = ("speech_tokenizer",)  # folders in which a checkpoint of another layout keeps a second network
VARIANTS = ("", "bf16", "fp16")  # of a component's weights, the best first


def one_copy(names: list[str]) -> list[str]:
    """Drops the files in Mistral's layout if the same weights are also there in the layout of transformers."""
    return [name for name in names if not (name.startswith("consolidated") and "model.safetensors" in names)]


def variant_of(name: str) -> str:
    """The variant in the name of a file of weights, such as fp16 in model.fp16-00001-of-00002.safetensors."""
    return re.sub(r"-\d+-of-\d+", "", name).removesuffix(".safetensors").partition(".")[2]


def best_variant(names: Collection[str]) -> list[str]:
    """Of a component's files of weights, those of the best variant that it has."""
    by_variant = ([name for name in sorted(names) if variant_of(name) == variant] for variant in VARIANTS)
    return next(filter(None, by_variant), [])


def read_header(path: Path) -> dict[str, tuple[Shape, str]]:
    try:
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: (tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in tensors.items()}
    except (OSError, SafetensorError) as error:
        raise StartError(f"Cannot read {path}: {error}") from None


def check_no_rivals(tensors_by_file: Mapping[str, Collection[str]]) -> None:
    """Raises if two files hold the same tensor, as a fine-tune beside its base model does."""
    holders: dict[str, str] = {}
    for file, names in sorted(tensors_by_file.items()):
        for name in names:
            if holders.setdefault(name, file) != file:
                raise StartError(
                    f"{holders[name]} and {file} both hold {name}, so it is not clear which to serve. Put the name of "
                    f"one after the model's, as in MODEL/{file}, or remove the other"
                )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    is_component: bool = False  # of another checkpoint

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
        """The content of `config.json`, which is empty for a checkpoint without one."""
        return self.read_json("config.json") if self.has("config.json") else {}

    @cached_property
    def chat_template(self) -> str:
        """The chat template, or "" if there is none. Of several named ones, it is the one for tools."""
        if self.has("chat_template.jinja"):
            return self.read_text("chat_template.jinja")
        for name in filter(self.has, ("chat_template.json", "tokenizer_config.json")):
            if isinstance(template := self.read_json(name).get("chat_template"), list):
                named = {entry["name"]: entry["template"] for entry in template}
                return named.get("tool_use") or named.get("default", "")
            if template:
                return template
        return ""

    @cached_property
    def pipeline(self) -> dict[str, Any]:
        """The content of `model_index.json`, which is empty unless the checkpoint is in diffusers' layout."""
        return self.read_json(PIPELINE_INDEX) if self.has(PIPELINE_INDEX) else {}

    @cached_property
    def components(self) -> dict[str, "Checkpoint"]:
        """The parts that have a folder of their own. Its name, and a dot, stand before the names of their tensors."""
        listed = [name for name, entry in self.pipeline.items() if isinstance(entry, list) and any(entry)]
        listed += [name for name in COMPANIONS if self.has(f"{name}/config.json")]
        return {name: Checkpoint(self.folder / name, is_component=True) for name in listed if name.isidentifier()}

    def component(self, name: str) -> "Checkpoint":
        if name not in self.components:
            raise StartError(f"The checkpoint in {self.folder} has no {name}")
        return self.components[name]

    @property
    def indexed_files(self) -> list[str]:
        index = next(filter(self.has, (INDEX, DIFFUSERS_INDEX)), None)
        return sorted(set(self.read_json(index).get("weight_map", {}).values())) if index else []

    @property
    def weight_files(self) -> list[Path]:
        of_components = [file for component in self.components.values() for file in component.weight_files]
        return [*(self.folder / name for name in self.indexed_files or self._own_files()), *of_components]

    def choose_weights(self, names: Collection[str]) -> list[str]:
        """Of these files of weights in its own folder, those that count. Beside a pipeline, they are only copies."""
        if self.pipeline:
            return []
        return best_variant(names) if self.is_component else one_copy(sorted(names))

    def _own_files(self) -> list[str]:
        return self.choose_weights([path.name for path in self.folder.glob("*.safetensors")])

    @cached_property
    def headers(self) -> dict[str, tuple[Shape, str]]:
        """The shape and stored type of every tensor, by name."""
        by_file = {name: read_header(self.folder / name) for name in self.indexed_files or self._own_files()}
        check_no_rivals(self.tensors_by_file(but=by_file) | by_file)
        headers = {name: header for some in by_file.values() for name, header in some.items()}
        for part, component in self.components.items():
            headers |= {f"{part}.{name}": header for name, header in component.headers.items()}
        return headers

    def tensors_by_file(self, but: Collection[str] = ()) -> dict[str, Collection[str]]:
        """The tensors' names in each file of weights, even one that the index leaves out, except the files in `but`."""
        found: dict[str, Collection[str]] = {}
        for name in self._own_files():
            if name not in but:
                with suppress(StartError):  # a file that is needed is reported when it is read
                    found[name] = read_header(self.folder / name)
        return found

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for name, (shape, _) in self.headers.items()}
