"""Finds each word of a line among the line's phonemes, of which espeak does not say where they came from.

Each word is also turned into phonemes by itself. Most then read the same as in the line, and the rest lie between them.
"""

import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np

MARKS = ("Lm", "Mn")  # Unicode's categories of those for stress, length and the like


def is_sounded(phoneme: str) -> bool:
    """Whether a phoneme is part of a word, and no space or punctuation."""
    return unicodedata.category(phoneme[0])[0] in "LM" or phoneme.isdigit()


def place_words(alone: Sequence[Sequence[str]], line: Sequence[str]) -> list[int]:
    """Where each word begins, and where the last ends, counted in the line's sounded phonemes.

    `alone` has the phonemes of each word by itself.
    """
    ours, theirs = [run for word in alone for run in _runs(word)], _runs(line)
    our_starts, their_starts = (np.cumsum([0, *map(len, runs)]) for runs in (ours, theirs))
    matcher = SequenceMatcher(None, list(map(_unmarked, ours)), list(map(_unmarked, theirs)))
    anchors = {0: 0}
    for _, our_start, our_end, their_start, their_end in matcher.get_opcodes():
        if our_end - our_start == their_end - their_start:
            anchors |= dict(zip(our_starts[our_start:our_end], their_starts[their_start:their_end], strict=True))
        anchors[our_starts[our_end]] = their_starts[their_end]
    starts = np.cumsum([0, *(sum(map(is_sounded, word)) for word in alone)])
    return np.interp(starts, list(anchors), list(anchors.values())).round().astype(int).tolist()


def _runs(phonemes: Sequence[str]) -> list[list[str]]:
    return [list(run) for is_word, run in groupby(phonemes, is_sounded) if is_word]


def _unmarked(run: Sequence[str]) -> str:
    return "".join(letter for letter in "".join(run) if unicodedata.category(letter) not in MARKS)
