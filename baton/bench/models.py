"""Which checkpoint a benchmark serves."""

from collections.abc import Callable, Sequence
from pathlib import Path

from baton.errors import StartError
from baton.models.family import Family
from baton.models.registry import locate_model, open_family

CHECKOUT = Path(__file__).parents[2]
MINIATURES = CHECKOUT / "tests" / "reference"


def choose_model(given: Sequence[str], row: str, suits: Callable[[Family], bool]) -> tuple[str, Family]:
    """Returns the source and family of the first model that suits a row.

    It tries those that the user gave, and then the miniatures of a source checkout.
    """
    for source in [*given, *map(str, sorted(MINIATURES.glob("*/checkpoint")))]:
        family = open_family(locate_model(source).download())
        if suits(family):
            return source, family
    raise StartError(f"Outside a source checkout, the row {row} needs its model: add --model MODEL")


def has_voices(family: Family) -> bool:
    """Whether the model speaks without a clip to clone."""
    return bool(family.speaker and family.speaker.voices)
