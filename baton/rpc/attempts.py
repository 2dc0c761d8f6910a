"""The `ar` actors to which this process has sent each open export.

Serve silently sends a call to another replica if the first did not acknowledge it, though that one may have begun.
This is a module of its own because Serve pickles the router's by value.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_open: dict[str, list[str]] = {}


@contextmanager
def recording_attempts(export_id: str, actors: list[str]) -> Iterator[None]:
    _open[export_id] = actors
    try:
        yield
    finally:
        del _open[export_id]


def note_attempt(export_id: str, actor: str) -> None:
    _open.get(export_id, []).append(actor)
