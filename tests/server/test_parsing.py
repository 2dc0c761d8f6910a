"""The gateway's pure parts."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.server.pipelines.thought import ThoughtSplitter
from baton.server.routes.bodies import flatten, unfold_form


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("\n<think> a < b </think>\n c </think> ", ("a < b", "c </think> ")),
        ("<think>cut </thi", ("cut </thi", "")),
        (" plain <think>x</think>", ("", " plain <think>x</think>")),
        ("<thin", ("", "<thin")),
    ],
)
@given(cuts=st.lists(st.integers(0, 40)))
def test_a_thought_splits_the_same_however_it_arrives(text, parts, cuts):
    splitter, cuts = ThoughtSplitter(), [0, *sorted(cuts), 99]
    pieces = [splitter.feed(text[start:stop], stop == 99) for start, stop in pairwise(cuts)]
    assert tuple(map("".join, zip(*pieces, strict=True))) == parts


def test_a_form_may_nest_its_values_in_any_clients_way():
    form = [
        ("prompt", "{}"),
        ("image[]", b"1"),
        ("url", "data:,2"),
        ("image", b"3"),
        ("extra_params[think]", "true"),
        ("extra_params[cfg_interval][]", "0"),
        ("extra_params[cfg_interval][1]", "1"),
        ("extra_params", '{"cfg_img_scale": 2}'),
        ("seed", "null"),
        ("size", ""),
    ]
    assert flatten(unfold_form(form)) == {
        "prompt": "{}",
        "images": [b"1", "data:,2", b"3"],
        "think": "true",
        "cfg_interval": ["0", "1"],
        "cfg_img_scale": 2,
    }
