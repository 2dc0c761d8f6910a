"""Which checkpoint a benchmark serves."""

from collections.abc import Callable, Sequence
from pathlib import Path

from baton.errors import StartError
from baton.models.family import Family
from baton.models.registry import locate_model, open_family

CHECKOUT = Path(__file__).parents[2]
MINIATURES = CHECKOUT / "tests" / "reference"


def choose_model(given: Sequence[str], row: str, suits: Callable[[Family], bool]) -> tuple[str, Family]:
    """The first that suits, of those that the user gave and then of the source checkout's miniatures."""
    for source in [*given, *map(str, sorted(MINIATURES.glob("*/checkpoint")))]:
        if suits(family := open_family(locate_model(source).download())):
            return source, family
    raise StartError(f"Outside a source checkout, the row {row} needs its model: add --model MODEL")
