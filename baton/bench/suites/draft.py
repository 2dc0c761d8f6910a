"""Drafts of the `shapes` model against its exact images: their speed, their accuracy and their distance."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from baton.bench.rows import Row, compare, seconds, summarise
from baton.bench.server import serving
from baton.bench.shapes import STEPS, accuracy, distance, draw, draw_all
from baton.models.nn.forecast import skipped_steps
from baton.server.pipelines.drawing import STRIDES

QUALITY_OF_ROW = {"draft": "low", "medium": "medium"}
TIMED_IMAGES = 5


def measure_drafts(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with serving("shapes") as client:
        pictures = cache(partial(draw_all, client))

        def rate(quality: str) -> float:
            return TIMED_IMAGES / seconds(
                lambda: [draw(client, "a red circle", seed, quality) for seed in range(TIMED_IMAGES)]
            )

        for name in names:
            draft, _, kind = name.partition("-")
            quality = QUALITY_OF_ROW[draft]
            if kind == "accuracy":
                yield summarise(name, "% right", [(accuracy(pictures(quality)), accuracy(pictures("high")))])
            elif kind == "distance":  # against as few passes without forecasting
                skipped = skipped_steps([True] * (STEPS - 1), STRIDES[quality])
                plain = pictures("high", STEPS - len(skipped))
                exact = pictures("high")
                yield summarise(name, "of 255", [(distance(pictures(quality), exact), distance(plain, exact))])
            else:
                yield compare(name, "images/s", partial(rate, quality), partial(rate, "high"), warm=True)
