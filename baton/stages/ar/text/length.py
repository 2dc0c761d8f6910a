"""Tells that a text is too long for the context, without tokenising all of it."""

from collections.abc import Iterable
from typing import Any

SLICE_CHARACTERS = 16_384
TOKENS_FOR_A_CUT = 16  # more than a cut through a word adds


def has_more_tokens(tokenizer: Any, texts: Iterable[str], most: int) -> bool:
    """Whether the texts are sure to have more than `most` tokens. It stops at the slice that shows it."""
    text, count = "".join(texts), 0
    for start in range(0, len(text), SLICE_CHARACTERS):
        count += len(tokenizer.encode(text[start : start + SLICE_CHARACTERS], add_special_tokens=False))
        count -= TOKENS_FOR_A_CUT
        if count > most:
            return True
    return False
