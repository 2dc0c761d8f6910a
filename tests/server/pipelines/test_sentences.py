import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.server.pipelines.sentences import SentenceCutter, split_text


def test_a_short_text_is_one_piece_as_it_is():
    assert split_text(text := " 海" * 500) == [text]


@pytest.mark.parametrize(
    "unit",
    [
        "Dr. Lee paid 3.50 for it, e.g. on Friday. ",
        'He asked, "Is it so?" ',
        "今天天气很好，我们去公园。",  # noqa: RUF001
        "आज मौसम अच्छा है। ",
        "هل الطقس جميل اليوم؟ ",
        "བཀྲ་ཤིས། ",
        "a line without a stop\n",
        "only a clause, ",
        "words ",
        "e\u0301\u0323",
        "👩‍👩‍👧",
    ],
)
def test_a_long_text_is_cut_at_the_best_kind_of_place_that_it_has(unit):
    pieces = split_text(unit * 700)
    assert "".join(pieces) == unit * 700
    assert all(piece == unit * (len(piece) // len(unit)) for piece in pieces)
    assert all(900 < len(piece.encode()) <= 1000 for piece in pieces[:-1])


@given(st.text("aB .!\n海。\u0301", min_size=1, max_size=30), st.integers(1001, 3000))
def test_nothing_is_lost_and_no_piece_is_too_long(unit, length):
    pieces = split_text(text := (unit * length)[:length])
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(piece.strip() and len(piece.encode()) <= 1000 for piece in pieces)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith paid 3.50 for it. ", 'He said "No!" ', "Why?"],
        ["Steps:\n\n", "1. Mix it.\n", "2. Bake it."],
        ["**One. Two.** ", "Run `a. B` now. ", "Done"],
        ["| A. B | C |\n|-|-|\n| d | e |\n\n", "See [Up. The film](http://x.y) now. ", "Done"],
        ["你好。", "再见。"],
        ["word " * 200, "word " * 399],
    ],
    ids=lambda sentences: sentences[0][:10],
)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_growing_text_is_cut_alike_however_it_arrives(sentences, size):
    text, cutter = "".join(sentences), SentenceCutter()
    cut = [one for start in range(0, len(text), size) for one in cutter.feed(text[start : start + size])]
    assert [*cut, cutter.rest] == sentences
