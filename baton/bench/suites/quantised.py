"""What 8 bits cost in quality: for the pictures of `shapes`, and for a language model's perplexity."""

import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from pydoc_data.topics import topics

from PIL import Image

from baton.bench.rows import Row, summarise
from baton.bench.server import serving
from baton.bench.shapes import accuracy, distance, draw_all
from baton.bench.suites.chat import MODEL

QUALITY_ROWS = [f"{scheme}-{kind}" for scheme in ("int8", "fp8") for kind in ("accuracy", "distance", "perplexity")]
EXACT, UNQUANTISED = ("--dtype", "float32"), ("--dtype", "bfloat16")
PASSAGES, CHARACTERS = 16, 2000


def measure_quality(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    for name in names:
        scheme, _, kind = name.partition("-")
        flags = ("--quantization", scheme)
        if kind == "accuracy":
            yield summarise(name, "% right", [(accuracy(_pictures(*flags)), accuracy(_pictures(*EXACT)))])
        elif kind == "distance":
            ours = distance(_pictures(*flags), _pictures(*EXACT))
            theirs = distance(_pictures(*UNQUANTISED), _pictures(*EXACT))
            yield summarise(name, "of 255", [(ours, theirs)])
        else:
            yield summarise(name, "perplexity", [(_perplexity(*flags), _perplexity(*EXACT))])


@cache
def _pictures(*flags: str) -> list[Image.Image]:
    with serving("shapes", *flags) as client:
        return draw_all(client)


@cache
def _perplexity(*flags: str) -> float:
    """The perplexity of the chat model, served with these flags.

    The text is the beginnings of the longest topics of Python's help, which every machine that runs Baton has.
    """
    passages = [text[:CHARACTERS] for text in sorted(set(topics.values()), key=len)[-PASSAGES:]]
    logprobs = []
    with serving(MODEL, *flags) as client:
        for passage in passages:
            body = {"prompt": passage, "echo": True, "logprobs": 0, "max_tokens": 1}
            [choice] = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][1:-1]  # the first has none, and the last was generated
    return math.exp(-statistics.fmean(logprobs))
