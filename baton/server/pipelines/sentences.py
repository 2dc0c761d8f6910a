"""Cuts a long text into pieces that are each spoken in one pass."""

import regex

ONE_PASS_CHARACTERS = 1000
# Bytes follow speaking time across scripts better than characters do: one Chinese character is a syllable.
PIECE_BYTES = 1000

_CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# The places to cut, best first. A Latin full stop needs a space after it, and then no small letter.
_CUTS = [
    regex.compile(pattern)
    for pattern in (
        rf"(?<!\b(?:Mr|Mrs|Ms|Dr|Prof|St|\p{{Lu}}))[.…]++{_CLOSERS}\s++(?!\p{{Ll}})|[!?]++{_CLOSERS}\s+"
        rf"|(?:(?![.!?])[\p{{Sentence_Terminal}}།])++{_CLOSERS}\s*|\n\s*\n\s*",
        rf"[.…]{_CLOSERS}\s+|\n\s*",
        r"[,;:]\s+|(?![\x00-\x7f])\p{Terminal_Punctuation}\s*",
        r"\s+",
        r"\X",
    )
]


def split_text(text: str) -> list[str]:
    """Joined, the pieces are the text, but for any piece that would be only white space."""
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
    for cut in _CUTS:
        # One character past the limit, to see what follows a full stop and whether a letter has more marks.
        if ends := [match.end() for match in cut.finditer(text, start, limit + 1) if match.end() <= limit]:
            return ends[-1]
    return limit
