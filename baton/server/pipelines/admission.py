"""How much work the gateway has taken on, and the refusal of more. The stages queue whatever it lets in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.errors import Overloaded


@dataclass(eq=False)
class Queue:
    """Whatever comes while there is room is let in, however large: so small requests cannot keep a large one out."""

    what: str
    load: int = 0

    @contextmanager
    def holding(self, amount: int, room: int) -> Iterator[None]:
        if self.load >= room:
            raise Overloaded(f"The server is at its limit of {room:,} {self.what}. Try again soon.", code="overloaded")
        self.load += amount
        try:
            yield
        finally:
            self.load -= amount
