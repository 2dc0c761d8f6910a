"""Finds a checkpoint in a folder or on the model hub. A hub's weights can be looked into before they are fetched."""

import json
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx2
import psutil
from huggingface_hub import (
    hf_hub_download,
    is_offline_mode,
    model_info,
    parse_safetensors_file_metadata,
    snapshot_download,
)
from huggingface_hub.errors import DryRunError, IncompleteSnapshotError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars, validate_repo_id
from tqdm import tqdm

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint, check_no_rivals
from baton.models.hub.client import hub_errors
from baton.models.hub.views import rivals_of, view_of

# A checkpoint's code is fetched too, but runs only with trust_remote_code.
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py"]
WEIGHTS = r"(\.safetensors|pytorch_model[^/]*\.bin)$"
ABANDONED_SECONDS, LOOKUP_SECONDS = 3600, 10
PACKAGED = {"shapes": Path(__file__).parents[2] / "shapes"}


@dataclass(frozen=True)
class Source:
    """A checkpoint that has been found, and what is still to be fetched of it."""

    folder: Path  # has the small files now, and the others after `download`
    repository: str = ""
    commit: str = ""
    missing: Mapping[str, int] = field(default_factory=dict)  # sizes, by path in the repository
    prefix: str = ""  # the checkpoint's folder in the repository
    viewed: Path | None = None  # the checkpoint's own folder, if `folder` has only links to it
    chosen: str = ""  # the file of weights that the user named
    is_unconfirmed: bool = False  # the hub did not answer, so the cache's commit may not be the newest

    @property
    def own_folder(self) -> Path:
        return self.viewed or self.folder

    @property
    def cache(self) -> Path:
        """The repository's folder in the hub's cache."""
        return self.own_folder.parents[1 + self.prefix.count("/")]

    @property
    def missing_weights(self) -> list[str]:
        """The safetensors files beside the configuration that are still to be fetched."""
        names = (name.removeprefix(self.prefix) for name in self.missing)
        return [name for name in names if name.endswith(".safetensors") and "/" not in name]

    def tensors_by_file(self) -> dict[str, Collection[str]]:
        """The tensors of each file of weights, from its header, also for files that are not fetched yet."""
        remote = {name: self._header(self.prefix + name) for name in self.missing_weights}
        return Checkpoint(self.folder).tensors_by_file() | remote

    def outline(self, scratch: Path) -> Checkpoint:
        """The checkpoint as it will be. A file that is not fetched yet is all holes, but for a safetensors header."""
        if not self.missing:
            return Checkpoint(self.folder)
        present = {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if path.is_file()}
        for name, path in present.items():
            _with_folder(scratch / name).symlink_to(path)
        for name, size in self.missing.items():
            if (local := name.removeprefix(self.prefix)) not in present:
                header = self._header(name) if name.endswith(".safetensors") else None
                write_hollow(_with_folder(scratch / local), header or size)
        return Checkpoint(scratch)

    def outline_with_extras(self, scratch: Path) -> Checkpoint:
        """Fetches all but the weights, and returns the outline: for a gateway on a machine that runs no stage."""
        extras = {name: size for name, size in self.missing.items() if not re.search(WEIGHTS, name)}
        replace(self, missing=extras).download()
        return self.outline(scratch)

    def download(self, on_progress: Callable[[int], object] = lambda _: None) -> Checkpoint:
        """Fetches the missing files in turn, since threads would outlast a Ctrl-C. Reports the bytes so far."""
        done = 0

        class Progress(tqdm):
            """Takes the place of the hub's own bars, which show nothing in a container's log."""

            def __init__(self, **options: Any) -> None:
                super().__init__(disable=True, initial=options.get("initial", 0))

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                on_progress(done + int(self.n))

            def update_transfer(self, *_: Any, **__: Any) -> None:
                """Without these two, the hub's client would make a second bar, for the bytes on the wire."""

            set_transfer_postfix_str = update_transfer

        if self.missing:
            self._drop_abandoned_downloads()
            check_disk([self])
        for name, size in self.missing.items():
            with hub_errors(self.repository):
                hf_hub_download(self.repository, name, revision=self.commit, tqdm_class=Progress)
            done += size
        return Checkpoint(self.folder)

    def _drop_abandoned_downloads(self) -> None:
        """Removes old partial files, which a replica that was killed has left."""
        for file in self.cache.glob("blobs/*.incomplete"):
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    file.unlink()

    def _header(self, name: str) -> dict[str, Any]:
        with hub_errors(self.repository):
            tensors = parse_safetensors_file_metadata(self.repository, name, revision=self.commit).tensors
        return {
            key: {"dtype": one.dtype, "shape": one.shape, "data_offsets": one.data_offsets}
            for key, one in tensors.items()
        }


def locate(
    source: str,
    revision: str | None = None,
    extra_files: Callable[[Checkpoint], Sequence[str]] = lambda _: (),
    repairs: Callable[[Checkpoint, Collection[str]], Mapping[str, str | None]] = lambda *_: {},
) -> Source:
    """Finds a folder, a model in the package, or OWNER/MODEL[/FOLDER] on the hub, of which it fetches the small files.

    The name of a file of weights may follow, to choose it over others that hold the same tensors.
    """
    place, _, file = source.rpartition("/")
    is_file = file.endswith(".safetensors") and not Path(source).expanduser().is_dir()
    found = _find((place or ".") if is_file else source, revision, extra_files)
    weight_files = {*found.missing_weights, *(path.name for path in found.folder.glob("*.safetensors"))}
    if changes := repairs(Checkpoint(found.folder), weight_files):
        found = _changed(found, changes)
    if is_file and Checkpoint(found.folder).pipeline:
        raise StartError(f"A pipeline's weights are those in the folders of its components. Name it without {file}")
    if not is_file:
        return _without_unindexed(found)
    rivals = rivals_of(file, Checkpoint(found.folder), found.tensors_by_file())
    return replace(_changed(found, dict.fromkeys(rivals)), chosen=file)


def _changed(source: Source, changes: Mapping[str, str | None]) -> Source:
    """A view of the checkpoint in which some files have another text or, for None, are left out."""
    missing = {name: size for name, size in source.missing.items() if name.removeprefix(source.prefix) not in changes}
    coming = {name.removeprefix(source.prefix).partition("/")[0] for name in missing}
    names = ({path.name for path in source.folder.iterdir()} | coming) - changes.keys()
    view = view_of(source.folder, names, {name: text for name, text in changes.items() if text is not None})
    return replace(source, folder=view, missing=missing, viewed=source.own_folder)


def _without_unindexed(source: Source) -> Source:
    """Drops the files of weights that the index leaves out. Raises if one of them may be what the user means."""
    if not (source.missing and (indexed := Checkpoint(source.folder).indexed_files)):
        return source
    spare = {name for name in source.missing_weights if name not in indexed}
    if spare:
        check_no_rivals(source.tensors_by_file())
    missing = {name: size for name, size in source.missing.items() if name.removeprefix(source.prefix) not in spare}
    return replace(source, missing=missing)


def _find(source: str, revision: str | None, extra_files: Callable[[Checkpoint], Sequence[str]]) -> Source:
    folder = Path(source).expanduser()
    if folder.is_dir() and (source not in PACKAGED or (folder / "config.json").exists()):
        _check_links(folder)
        return Source(folder.resolve())
    if source in PACKAGED:
        return Source(PACKAGED[source])
    parts = source.rstrip("/").split("/")
    repository, prefix = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
    if not _is_repository(repository) or folder.exists() or ".." in parts:
        raise StartError(f"{source} is not a folder. Name a checkpoint's folder, or a hub id such as OWNER/MODEL")
    with hub_errors(source):
        snapshot = _snapshot(repository, revision, [prefix + pattern for pattern in SMALL_FILES])
        checkpoint = Checkpoint(snapshot / prefix)
        if not any(checkpoint.folder.glob("*.json")):
            raise FileNotFoundError("there is no configuration file")
        choices = ([*checkpoint.indexed_files, "*.safetensors", *extra_files(checkpoint)], ["pytorch_model*.bin"])
        try:
            listings = (_snapshot(repository, snapshot.name, [prefix + one for one in some], True) for some in choices)
            files: list[Any] = next(filter(None, listings), [])
        except (DryRunError, LocalEntryNotFoundError):  # offline
            files = []
        is_cached = any(any(checkpoint.folder.glob(pattern)) for some in choices for pattern in some)
        if not (files or is_cached or checkpoint.weight_files):
            raise FileNotFoundError("its weights are not there, or cannot be reached")
    sizes = {file.filename.removeprefix(prefix): file.file_size for file in files}
    wanted = {*_weights_among(sizes, checkpoint), *choices[0]} & sizes.keys()
    missing = {prefix + name: sizes[name] for name in sorted(wanted) if not (checkpoint.folder / name).exists()}
    is_unconfirmed = (
        revision != snapshot.name and not is_offline_mode() and _newest(repository, revision) != snapshot.name
    )
    return Source(checkpoint.folder, repository, snapshot.name, missing, prefix, is_unconfirmed=is_unconfirmed)


def _weights_among(names: Collection[str], checkpoint: Checkpoint) -> list[str]:
    """Of a repository's files of weights, those that the checkpoint reads."""
    wanted = checkpoint.choose_weights([name for name in names if "/" not in name])
    for part, component in checkpoint.components.items():
        own = [name.removeprefix(f"{part}/") for name in names if name.startswith(f"{part}/")]
        wanted += [f"{part}/{name}" for name in component.indexed_files or component.choose_weights(own)]
    return wanted


def _newest(repository: str, revision: str | None) -> str | None:
    """A branch's commit, or None if the hub does not say. A snapshot falls back on the cache without telling."""
    try:
        return model_info(repository, revision=revision, timeout=LOOKUP_SECONDS).sha
    except httpx2.HTTPError:
        return None


def _check_links(folder: Path) -> None:
    """Raises if links lead nowhere, as they do in a snapshot that was copied or mounted without its cache."""
    broken = [path for path in sorted(folder.iterdir()) if path.is_symlink() and not path.exists()]
    needed = [path for path in broken if path.suffix in (".json", ".safetensors", ".onnx")]
    if needed:
        raise StartError(
            f"{needed[0]} is a link to {needed[0].readlink()}, which is not there. A snapshot of the hub's cache "
            "needs its blobs: copy it with `cp -rL`, mount the whole cache, or name the model by its id"
        )


def check_disk(sources: Sequence[Source]) -> None:
    """Raises if the hub's cache has no room for all that is still to be fetched."""
    lacking = [source for source in sources if source.missing]
    if not lacking:
        return
    needed, disk = sum(map(_bytes_to_come, lacking)), lacking[0].cache
    if needed > (free := shutil.disk_usage(disk).free):
        raise StartError(
            f"The download needs {needed / 2**30:.1f} GB, and the disk of {disk.parent} has {free / 2**30:.1f} GB "
            "free: make room, or set HF_HOME to a folder on a larger disk"
        )


def _bytes_to_come(source: Source) -> int:
    """The room that the missing files will still take. Another replica on this machine may be fetching them."""
    arrived = 0
    for file in source.cache.glob("blobs/*.incomplete"):
        with suppress(FileNotFoundError):
            arrived += file.stat().st_size
    return max(0, sum(source.missing.values()) - arrived)


def fetch_checkpoint(source: str) -> Checkpoint:
    return locate(source).download()


def drop_partial_downloads() -> None:
    """Removes the files that this process is still fetching. The hub's client would neither resume nor remove them."""
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            Path(file.path).unlink(missing_ok=True)


def write_hollow(path: Path, content: Mapping[str, Any] | int) -> None:
    """Writes a file that takes no room: of so many bytes, or of the tensors that a safetensors header describes."""
    with path.open("wb") as file:
        if not isinstance(content, int):
            text = json.dumps(content).encode()
            file.write(len(text).to_bytes(8, "little") + text)
            content = file.tell() + max(tensor["data_offsets"][1] for tensor in content.values())
        file.truncate(content)


def _snapshot(repository: str, revision: str | None, patterns: list[str], dry_run: bool = False) -> Any:
    options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ["onnx/*"]}
    try:
        with disable_progress_bars():
            found = snapshot_download(repository, dry_run=dry_run, **options)
    except IncompleteSnapshotError as error:
        # Offline, the cache may hold all that is needed and still not all that matches. The loader names a real gap.
        found = error.snapshot_path
    return Path(found) if isinstance(found, str) else found


def _is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
