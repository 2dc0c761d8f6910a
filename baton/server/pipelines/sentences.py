"""Cuts a text into pieces that are each spoken in one pass: a long one, or one that is still being written."""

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
# Where a sentence may have ended, once the next has begun.
BETWEEN_SENTENCES = regex.compile(
    r"""(?:\p{STerm}[\p{Pe}\p{Pf}"'*_]*+\s++|(?![\x00-\x7f])\p{STerm}[\p{Pe}\p{Pf}]*+|\n\s*+)(?=\P{STerm})"""
)


class SentenceCutter:
    """Cuts a growing text into sentences. Where it cuts does not depend on the bits in which the text came."""

    def __init__(self) -> None:
        self.rest = ""

    def feed(self, text: str) -> list[str]:
        """The sentences that are now known to have ended."""
        self.rest += text
        sentences = []
        while end := self._first_end():
            sentences.append(self.rest[:end])
            self.rest = self.rest[end:]
        return sentences

    def _first_end(self) -> int | None:
        for gap in BETWEEN_SENTENCES.finditer(self.rest, 0, PIECE_BYTES):
            if _is_whole_sentence(self.rest[: gap.end()], gap[0], self.rest[gap.end()]):
                return gap.end()
        return _last_cut(self.rest, 0, PIECE_BYTES) if len(self.rest) >= 2 * PIECE_BYTES else None


def _is_whole_sentence(text: str, gap: str, following: str) -> bool:
    """Whether a text has words, closes the Markdown that it opens, and does not end in an abbreviation."""
    if not regex.search(r"\p{L}", text) or text.count("**") % 2 or text.count("`") % 2:
        return False
    is_in_table = text.rstrip().rpartition("\n")[2].startswith("|") and ("\n" not in gap or following == "|")
    if is_in_table or text.count("[") > text.count("]"):
        return False
    if "\n" in gap or not gap.startswith("."):
        return True
    sentences: list[str] = list(sentencex.segment("en", regex.sub("[*_]", "", text) + following))
    return sentences[-1] == following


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
