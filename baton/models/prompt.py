"""A prompt as the `ar` stage takes it: token ids, and the items that an encoder turns into embeddings."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Item:
    """A run of a prompt's tokens whose embeddings are computed from `data`.

    Equal items have equal digests, on which vLLM keys its prefix and encoder caches.
    """

    kind: str
    offset: int
    length: int
    markers: int  # this many tokens at each end keep their own embeddings
    digest: str
    data: np.ndarray = field(compare=False, repr=False)

    @classmethod
    def of(cls, kind: str, data: np.ndarray, length: int, markers: int = 0) -> "Item":
        digest = f"{'x'.join(map(str, data.shape))}-{kind}-{hashlib.sha256(data.tobytes()).hexdigest()}"
        return cls(kind, 0, length, markers, digest, data)


def shape_in_digest(digest: str) -> tuple[int, ...]:
    """The shape of an item's data, for a worker: vLLM does not send it data that the prefix cache covers."""
    return tuple(map(int, digest.partition("-")[0].split("x")))


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...] = ()
    items: tuple[Item, ...] = ()
    rope: int = 0  # the position of whatever follows, which may be less than the number of tokens
    salt: str = ""  # prompts share cached work only if they have the same

    @classmethod
    def of_text(cls, *token_ids: int) -> "Prompt":
        return cls(token_ids, rope=len(token_ids))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __add__(self, other: "Prompt") -> "Prompt":
        return self.followed_by([other])

    def followed_by(self, others: Iterable["Prompt"]) -> "Prompt":
        ids, items, rope = list(self.token_ids), list(self.items), self.rope
        for other in others:
            items += [replace(item, offset=item.offset + len(ids)) for item in other.items]
            ids += other.token_ids
            rope += other.rope
        return Prompt(tuple(ids), tuple(items), rope, self.salt)

    def salted(self, salt: str) -> "Prompt":
        return replace(self, salt=salt)

    @property
    def key(self) -> str:
        """A routing key, equal for prompts that likely share a dear prefix: the first item's digest, or the text's."""
        return self.items[0].digest if self.items else hashlib.sha256(np.array(self.token_ids).tobytes()).hexdigest()

    def shared_length(self, other: "Prompt") -> int:
        """How many leading tokens have the same keys and values in both prompts."""
        pairs = enumerate(zip(self.token_ids, other.token_ids, strict=False))
        length = next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(self), len(other)))
        return min([length, *(item.offset for item in set(self.items) ^ set(other.items))])
