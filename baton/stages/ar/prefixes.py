"""Lays out the contexts of an export so that a prefix which they share is prefilled and sent once."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.models.prompt import Prompt

Slices = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Tail:
    """The part of a prompt that no earlier one has: its tokens from `start` on, bound for the row `first_row`."""

    prompt: Prompt
    start: int
    first_row: int
    after: int | None  # the tail whose prefill leaves the tokens before `start` in the prefix cache

    @property
    def rows(self) -> int:
        return len(self.prompt) - self.start


@dataclass(frozen=True)
class Sharing:
    tails: tuple[Tail, ...]
    contexts: tuple[Slices, ...]  # each as pairs: a tail's index, and how many of its first rows

    @property
    def rows(self) -> int:
        return sum(tail.rows for tail in self.tails)


def share_prefixes(prompts: Sequence[Prompt]) -> Sharing:
    """Cuts prompts into tails. The longest goes first, so that a prompt which is a prefix of another needs none."""
    tails: list[Tail] = []
    whole: list[Slices] = []  # for each tail, all of its prompt
    contexts: dict[int, Slices] = {}
    for index, prompt in sorted(enumerate(prompts), key=lambda pair: -len(pair[1])):
        lengths = [prompt.shared_length(tail.prompt) for tail in tails]
        shared = max(lengths, default=0)
        after = lengths.index(shared) if shared else None
        contexts[index] = () if after is None else _first_rows(whole[after], shared)
        if shared < len(prompt):
            contexts[index] += ((len(tails), len(prompt) - shared),)
            tails.append(Tail(prompt, shared, sum(tail.rows for tail in tails), after))
            whole.append(contexts[index])
    return Sharing(tuple(tails), tuple(contexts[index] for index in range(len(prompts))))


def _first_rows(slices: Slices, rows: int) -> Slices:
    kept = []
    for tail, count in slices:
        if rows > 0:
            kept.append((tail, min(count, rows)))
        rows -= count
    return tuple(kept)
