"""Scores the `shapes` model, on prompts whose pictures a program can judge."""

import base64
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any

import httpx
import numpy as np
from PIL import Image

from baton.bench.models import CHECKOUT
from baton.errors import StartError

STEPS, PROMPTS = 50, 100


def draw(client: httpx.Client, prompt: str, seed: int, quality: str = "high", steps: int = STEPS) -> Image.Image:
    body = {"prompt": prompt, "seed": seed, "quality": quality, "num_inference_steps": steps}
    [image] = client.post("/v1/images/generations", json=body).raise_for_status().json()["data"]
    return Image.open(io.BytesIO(base64.b64decode(image["b64_json"])))


def draw_all(client: httpx.Client, quality: str = "high", steps: int = STEPS) -> list[Image.Image]:
    """Draws each of the judge's prompts, with its index as the seed."""
    prompts = [prompt for prompt, _ in _judge().prompts(PROMPTS)]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda seed: draw(client, prompts[seed], seed, quality, steps), range(PROMPTS)))


def accuracy(pictures: list[Image.Image]) -> float:
    """The percentage of the pictures from `draw_all` that show what was asked."""
    pairs = zip(pictures, _judge().prompts(PROMPTS), strict=True)
    return 100 * sum(_judge().see(picture) == wish for picture, (_, wish) in pairs) / PROMPTS


def distance(pictures: list[Image.Image], exact: list[Image.Image]) -> float:
    """The mean absolute difference over all pixels and channels, on a scale of 255."""
    return float(np.abs(np.array(pictures, float) - np.array(exact)).mean())


@cache
def _judge() -> Any:
    """The module with the prompts and the judge. It is among the recipes, which are not installed."""
    if not (CHECKOUT / "recipes").is_dir():
        raise StartError(
            "The rows for accuracy and distance need a source checkout, which has the prompts and the judge"
        )
    sys.path.append(str(CHECKOUT))
    return import_module("recipes.shapes.judge")
