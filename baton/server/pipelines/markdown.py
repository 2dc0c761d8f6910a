"""Text as a reader would say it aloud, for a model that would pronounce Markdown's marks."""

import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# An indented paragraph is prose, and what looks like HTML or a link's definition is spoken.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["code", "reference"])
NARROWEST_PAGE, FULL_LINE = 40, 0.75


def without_markdown(text: str) -> str:
    """The words alone. A blank line ends a paragraph or a heading, and a line break an item, a row or a verse."""
    text = re.sub(r"(?<=\d)\*(?=\d)", " * ", text)  # a product is no emphasis
    return "\n\n".join(filter(None, map(_block, SyntaxTreeNode(PARSER.parse(text)).children)))


def _block(node: SyntaxTreeNode) -> str:
    if node.type == "inline":
        return _unwrapped("".join(_inline(node)))
    if node.type == "fence":
        return node.content.strip()
    parts = filter(None, map(_block, node.children))
    number = f"{node.info}. " if node.type == "list_item" and node.info else ""
    return number + {"tr": ", ", "blockquote": "\n\n"}.get(node.type, "\n").join(parts)


def _inline(node: SyntaxTreeNode) -> Iterator[str]:
    for part in node.walk():
        if part.type in ("softbreak", "hardbreak"):
            yield "\n"
        elif not part.children and part.type in ("text", "text_special", "code_inline"):
            yield part.content


def _unwrapped(paragraph: str) -> str:
    """Joins each line to the next if it ended only because the page was full."""
    lines = paragraph.split("\n")
    width, joined = max(map(len, lines)), [lines[0]]
    for line, following in pairwise(lines):
        is_full = width >= NARROWEST_PAGE and len(line) + 1 + len(following.partition(" ")[0]) > FULL_LINE * width
        joined += [" " if is_full else "\n", following]
    return "".join(joined)
