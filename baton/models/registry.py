"""The families that Baton knows. Another package adds one through the entry point group `baton.families`."""

from importlib.metadata import entry_points
from pkgutil import resolve_name

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint, fetch_checkpoint
from baton.models.family import Family, VllmFamily

BUILT_IN = [
    "baton.models.bagel.family:Bagel",
    "baton.models.mammoth.family:Mammoth",
    "baton.models.minicpm.family:MiniCpm",
    "baton.models.voxtral.family:Voxtral",
]


def families() -> list[type[Family]]:
    """In the order in which they are asked."""
    added = [entry.load() for entry in entry_points(group="baton.families")]
    return [*added, *map(resolve_name, BUILT_IN), VllmFamily]


def open_family(checkpoint: Checkpoint) -> Family:
    return _recognise(checkpoint)(checkpoint)


def open_model(source: str, revision: str | None = None) -> Family:
    """From a folder or the hub."""
    return open_family(fetch_checkpoint(source, revision, lambda found: _recognise(found).extra_files(found)))


def _recognise(checkpoint: Checkpoint) -> type[Family]:
    for family in families():
        if family.recognises(checkpoint):
            return family
    raise StartError(f"{checkpoint.folder} is not a checkpoint: it has no config.json")
