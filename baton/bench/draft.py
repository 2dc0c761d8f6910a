"""Drafts of the `shapes` model against its exact images: their speed, their accuracy and their distance."""

import base64
import io
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any

import httpx
import numpy as np
from PIL import Image

from baton.bench.models import CHECKOUT
from baton.bench.rows import Row, compare, seconds, summarise
from baton.bench.server import serving
from baton.errors import StartError
from baton.models.forecast import skipped_steps
from baton.server.drawing import STRIDES

DRAFTS = {"draft": "low", "medium": "medium"}
STEPS, PROMPTS, TIMED = 50, 100, 5


def measure_drafts(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with serving("shapes") as client:

        @cache
        def pictures(quality: str, steps: int = STEPS) -> list[Image.Image]:
            with ThreadPoolExecutor(16) as pool:
                prompts = (prompt for prompt, _ in _judge().prompts(PROMPTS))
                return list(pool.map(partial(_draw, client, quality, steps), prompts, range(PROMPTS)))

        def rate(quality: str) -> float:
            return TIMED / seconds(
                lambda: [_draw(client, quality, STEPS, "a red circle", seed) for seed in range(TIMED)]
            )

        def accuracy(quality: str) -> float:
            pairs = zip(pictures(quality), _judge().prompts(PROMPTS), strict=True)
            return 100 * sum(_judge().see(picture) == wish for picture, (_, wish) in pairs) / PROMPTS

        def distance(drawn: list[Image.Image]) -> float:
            return float(np.abs(np.array(drawn, float) - np.array(pictures("high"))).mean())

        for name in names:
            draft, _, kind = name.partition("-")
            quality = DRAFTS[draft]
            if kind == "accuracy":
                yield summarise(name, "% right", [(accuracy(quality), accuracy("high"))])
            elif kind == "distance":  # against as few passes without forecasting
                plain = pictures("high", STEPS - len(skipped_steps([True] * (STEPS - 1), STRIDES[quality])))
                yield summarise(name, "of 255", [(distance(pictures(quality)), distance(plain))])
            else:
                yield compare(name, "images/s", partial(rate, quality), partial(rate, "high"), warm=True)


def _draw(client: httpx.Client, quality: str, steps: int, prompt: str, seed: int) -> Image.Image:
    body = {"prompt": prompt, "seed": seed, "quality": quality, "num_inference_steps": steps}
    [image] = client.post("/v1/images/generations", json=body).raise_for_status().json()["data"]
    return Image.open(io.BytesIO(base64.b64decode(image["b64_json"])))


@cache
def _judge() -> Any:
    if not (CHECKOUT / "recipes").is_dir():
        raise StartError(
            "The rows for accuracy and distance need a source checkout, which has the prompts and the judge"
        )
    sys.path.append(str(CHECKOUT))
    return import_module("recipes.shapes.judge")
