"""Which characters of a text are spoken when."""

import pytest

from baton.models.speech import Caption
from baton.server.pipelines.markdown import origins_in, without_markdown
from baton.server.pipelines.script import Script


@pytest.mark.parametrize(
    "before",
    [
        "**the** ",
        "[a](http://the.end/the) ",
        "caf&eacute; ",
        "```the\nx\n```\n",
        "| a | b |\n|-|-|\n| c | ",
        "`[a](the)` ",
        "2*3 ",
    ],
)
def test_a_spoken_word_is_found_past_markdown(before):
    text = f"{before}the end"
    spoken = without_markdown(text)
    origins = origins_in(text, spoken)
    assert (origins[spoken.rindex("the end")], origins[-1]) == (len(before), len(text))
    assert origins == sorted(origins)


@pytest.mark.parametrize(
    ("seconds", "heard"),
    [(0, ""), (1.5, "One"), (2, "One two"), (4.1, "One two aaa bbb"), (9, "One two aaa bbb ccc ddd")],
)
def test_only_whole_words_count_as_heard(seconds, heard):
    captions = [Caption(0, 3, 0, 10), Caption(4, 7, 10, 20), Caption(8, 23, 20, 30), Caption(8, 23, 30, 60)]
    assert Script(10, "One two aaa bbb ccc ddd unspoken", captions).heard_by(seconds) == heard
