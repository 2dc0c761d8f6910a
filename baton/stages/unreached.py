"""The `ar` actors that this process has failed to reach, and when.

Serve silently sends a call to another replica if the first did not acknowledge it, though that one may have begun.
This is a module of its own because Serve pickles the router's by value.
"""

import time

_last_missed: dict[str, float] = {}


def note_unreached(actor: str) -> None:
    _last_missed[actor] = time.monotonic()


def unreached_since(moment: float) -> set[str]:
    return {actor for actor, missed in _last_missed.copy().items() if missed >= moment}
