"""Text as a reader would say it aloud, for a model that would pronounce Markdown's marks."""

import html
import re
from collections.abc import Sequence
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

# An indented paragraph is prose, and what looks like HTML or a link's definition is spoken.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["code", "reference"])
GAPS = {"th_close": ", ", "td_close": ", ", "tr_close": "\n"}
NARROWEST_PAGE, FULL_LINE = 40, 0.75
UNSPOKEN = re.compile(r"\]\([^()\n]{0,2000}\)|^ {0,3}(?:```|~~~)[^`\n]*$", re.MULTILINE)  # a link's address, a fence
ENTITY = re.compile(r"&#?\w{1,32};")


def without_markdown(text: str) -> str:
    """The words alone. A blank line ends a paragraph or a heading, and a line break an item, a row or a verse."""
    text = re.sub(r"(?<=\d)\*(?=\d)", " * ", text)  # a product is no emphasis
    parts: list[str] = []
    gap, number = "", ""
    for token in PARSER.parse(text):
        if token.type == "list_item_open" and token.info:
            number = f"{token.info}. "
        if words := token.content.strip() if token.type == "fence" else _unwrapped(_words(token.children or ())):
            parts += [gap if parts else "", number, words]
            gap, number = "\n", ""
        if token.nesting <= 0 and (token.level == 0 or token.type in GAPS):
            gap = GAPS.get(token.type, "\n\n")
    return "".join(parts)


def origins_in(text: str, spoken: str) -> list[int]:
    """For each character of `without_markdown(text)`, and for its end, its place in `text`.

    What is spoken is the text with some left out, so each letter or digit is the next of its kind there.
    """
    unsaid = UNSPOKEN.sub(lambda found: " " * len(found[0]), text)
    unsaid = ENTITY.sub(lambda found: html.unescape(found[0]).ljust(len(found[0])), unsaid)
    letters = iter(unsaid)
    if all(character in letters for character in spoken if character.isalnum()):  # or else some of that was code
        text = unsaid
    places, cursor = [], 0
    for character in spoken:
        near = len(text) if character.isalnum() else cursor + 4  # others may have been put in, or follow a few marks
        place = text.find(character, cursor, near)
        if place < 0 or (not character.isalnum() and any(map(str.isalnum, text[cursor:place]))):
            places.append(cursor)
        else:
            places.append(place)
            cursor = place + 1
    return [*places, cursor]


def _words(tokens: Sequence[Token]) -> str:
    parts = []
    for token in tokens:
        if token.type in ("softbreak", "hardbreak"):
            parts.append("\n")
        elif token.type in ("text", "text_special", "code_inline"):
            parts.append(token.content)
        elif token.type == "image":
            parts.append(_words(token.children or ()))
    return "".join(parts)


def _unwrapped(paragraph: str) -> str:
    """Joins each line to the next if it ended only because the page was full."""
    lines = paragraph.split("\n")
    width, joined = max(map(len, lines)), [lines[0]]
    for line, following in pairwise(lines):
        is_full = width >= NARROWEST_PAGE and len(line) + 1 + len(following.partition(" ")[0]) > FULL_LINE * width
        joined += [" " if is_full else "\n", following]
    return "".join(joined)
