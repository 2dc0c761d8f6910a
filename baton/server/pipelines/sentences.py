"""Cuts a long text into pieces that are each spoken in one pass."""

import regex
import sentencex

ONE_PASS_CHARACTERS = 1000
# Bytes follow speaking time across scripts better than characters do: one Chinese character is a syllable.
PIECE_BYTES = 1000

# The places to cut a piece in which no sentence ends, best first: a line, a clause, a word and a character.
LESSER_CUTS = [
    regex.compile(r"""[.…][\p{Pe}\p{Pf}"']*+\s+|།+\s*|\n\s*"""),
    regex.compile(r"[,;:]\s+|(?![\x00-\x7f])\p{Terminal_Punctuation}\s*"),
    regex.compile(r"\s+"),
    regex.compile(r"\X"),
]


def split_text(text: str) -> list[str]:
    """Cuts a text into pieces. Joined, they are the text, but for any piece that would be only white space."""
    if len(text) <= ONE_PASS_CHARACTERS:
        return [text]
    pieces, start = [], 0
    while start < len(text):
        room = len(text[start : start + PIECE_BYTES].encode()[:PIECE_BYTES].decode(errors="ignore"))
        end = len(text) if start + room == len(text) else _last_cut(text, start, start + room)
        pieces.append(text[start:end])
        start = end
    return [piece for piece in pieces if piece.strip()]


def _last_cut(text: str, start: int, limit: int) -> int:
    """The best place to end a piece that begins at `start`. It looks past `limit`, to see if a sentence goes on."""
    sentences = sentencex.get_sentence_boundaries("en", text[start : limit + PIECE_BYTES])
    if ends := [start + int(one["end_index"]) for one in sentences if 0 < one["end_index"] <= limit - start]:
        return ends[-1]
    for cut in LESSER_CUTS:
        if ends := [match.end() for match in cut.finditer(text, start, limit + 1) if match.end() <= limit]:
            return ends[-1]
    return limit
