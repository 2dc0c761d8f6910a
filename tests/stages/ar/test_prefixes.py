import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baton.models.prompt import Item, Prompt
from baton.stages.ar.prefixes import share_prefixes

# Both images have the same token ids as one of the texts.
SEGMENTS = [
    Prompt.of_text(1, 1, 1),
    Prompt.of_text(1, 2),
    *(Prompt((1, 1, 1), (Item.of("image", np.array([shade]), length=3),), rope=1) for shade in (0, 255)),
]
prompts = st.lists(st.sampled_from(SEGMENTS), max_size=4).map(lambda segments: sum(segments, Prompt()))


def rows_of(prompt):
    """A row stands for all that its keys and values depend on."""
    return [
        (prompt.token_ids[: index + 1], tuple(item for item in prompt.items if item.offset <= index))
        for index in range(len(prompt))
    ]


@given(st.lists(prompts, min_size=1, max_size=4))
def test_every_context_gets_its_own_rows_and_no_row_is_sent_twice(contexts):
    sharing = share_prefixes(contexts)
    sent = [rows_of(tail.prompt)[tail.start :] for tail in sharing.tails]
    for prompt, slices in zip(contexts, sharing.contexts, strict=True):
        assert [row for tail, count in slices for row in sent[tail][:count]] == rows_of(prompt)
    assert sharing.rows == len({row for prompt in contexts for row in rows_of(prompt)})
    assert [tail.first_row for tail in sharing.tails] == [sum(map(len, sent[:index])) for index in range(len(sent))]
