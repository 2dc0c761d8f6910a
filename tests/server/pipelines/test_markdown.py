import textwrap

import pytest

from baton.server.pipelines.markdown import without_markdown

PROSE = "The ferry left at nine, and the rain had stopped before dawn, so that we stood on the deck and watched. " * 3


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("Bring a **warm** coat.", "Bring a warm coat."),
        ("# Plan\nSee [the _map_](http://a.test/b), ~~not~~ `this`.", "Plan\n\nSee the map, not this."),
        ("We need\n- milk\n* lemons\n\n1. Pour\n2. Stir", "We need\n\nmilk\n\nlemons\n\n1. Pour\n2. Stir"),
        ("| a | b |\n|---|---|\n| 1 | 2 |", "a, b\n1, 2"),
        ("> Go.\n\n---\n```sh\nls\n```", "Go.\n\nls"),
        ("2*3*4 \\* 5", "2 * 3 * 4 * 5"),
        ("    It began.\n\n    It ended.", "It began.\n\nIt ended."),
        ("***", ""),
        pytest.param("*" * 3000 + "deep" + "*" * 3000, "deep", id="nested"),
    ],
)
def test_marks_are_dropped_and_words_are_kept(text, spoken):
    assert without_markdown(text) == spoken


@pytest.mark.parametrize("text", ["3 * 4", "a_b_c <d> & e", "[note]: see", "We need\nmilk\nlemons", "1887. It rained."])
def test_plain_text_stays(text):
    assert without_markdown(text) == text


@pytest.mark.parametrize("width", [48, 72, 100])
def test_wrapped_prose_is_one_line(width):
    assert without_markdown(textwrap.fill(PROSE, width)) == PROSE.strip()
