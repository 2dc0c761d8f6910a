"""Reads the timestamps that Whisper has written among its text."""

from collections.abc import Sequence
from typing import NamedTuple

TIMESTAMP_SECONDS = 0.02


class Span(NamedTuple):
    start: float  # seconds
    end: float
    tokens: Sequence[int]


def read_spans(tokens: Sequence[int], first_timestamp: int, seconds: float) -> tuple[list[Span], float]:
    """The segments of a pass over so many seconds, and the time up to which they account for the sound.

    Two timestamps in a row end one segment and begin the next. If the last one was left open, it is dropped here, and
    the model is to hear the rest again.
    """

    def time_of(token: int) -> float:
        return (token - first_timestamp) * TIMESTAMP_SECONDS

    cuts = [place for place in range(1, len(tokens)) if min(tokens[place - 1 : place + 1]) >= first_timestamp]
    is_closed = len(tokens) > 1 and tokens[-2] < first_timestamp <= tokens[-1]
    if not (cuts or is_closed):
        return [Span(0, seconds, tokens)], seconds
    ends = [*cuts, len(tokens)] if is_closed else cuts
    runs = [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    spans = [Span(min(time_of(run[0]), seconds), min(time_of(run[-1]), seconds), run) for run in runs]
    return spans, seconds if is_closed else spans[-1].end
