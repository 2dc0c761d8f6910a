"""Text as a reader would say it aloud, for a model that would pronounce Markdown's marks."""

import re
from collections.abc import Sequence
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

# An indented paragraph is prose, and what looks like HTML or a link's definition is spoken.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["code", "reference"])
GAPS = {"th_close": ", ", "td_close": ", ", "tr_close": "\n"}
NARROWEST_PAGE, FULL_LINE = 40, 0.75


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
