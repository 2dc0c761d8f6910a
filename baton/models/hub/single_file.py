"""Finds one file of weights, such as an adapter's, on the disk or on the model hub."""

from collections.abc import Collection
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

from baton.errors import StartError
from baton.models.hub.client import hub_errors

SUFFIX = ".safetensors"


def fetch_file(source: str) -> Path:
    """Finds a safetensors file, a folder that has just one, or OWNER/MODEL[/FILE] on the hub, which it fetches."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / _only_one(source, [file.name for file in path.iterdir()])
    if path.is_file() and path.suffix == SUFFIX:
        return path
    owner, _, rest = source.partition("/")
    model, _, file = rest.partition("/")
    if path.exists() or path.is_absolute() or not model or owner in (".", "..") or model.endswith(SUFFIX):
        raise StartError(f"{source} is not a safetensors file. Name one, or a hub id such as OWNER/MODEL")
    with hub_errors(source):
        repository = f"{owner}/{model}"
        return Path(hf_hub_download(repository, file or _only_one(source, _files_of(repository))))


def _files_of(repository: str) -> list[str]:
    """A repository's files or, if the hub does not answer, those of it that are in the cache."""
    try:
        return list_repo_files(repository)
    except Exception as error:
        try:
            folder = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
        except OSError:
            raise error from None
        return [str(file.relative_to(folder)) for file in folder.rglob("*")]


def _only_one(source: str, names: Collection[str]) -> str:
    found = sorted(name for name in names if name.endswith(SUFFIX))
    if not found:
        raise StartError(f"{source} has no safetensors file")
    if len(found) > 1:
        raise StartError(f"{source} has {len(found)} safetensors files. Name one, as in {source}/{found[0]}")
    return found[0]
