"""The recipe of `shapes` still runs, and its judge can be trusted."""

import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from baton.models.checkpoint import Checkpoint
from baton.models.hub.source import PACKAGED
from recipes.shapes import lessons
from recipes.shapes.judge import prompts, see
from recipes.shapes.scenes import render


def picture_of(wish):
    [pixels] = render([lessons.scene_of(wish, Random(0), is_exact=False)], 128, 128)
    return ((pixels.permute(1, 2, 0) + 1) * 127.5).round().byte().numpy()


def test_the_judge_reads_true_pictures_and_refuses_spoilt_ones():
    wishes = [wish for _, wish in prompts(100)]
    assert [see(Image.fromarray(picture_of(wish))) for wish in wishes] == wishes
    assert sum(wish.is_held_out for wish in wishes) == 20
    circle = picture_of(lessons.Wish("circle", "red"))
    striped = np.where(np.arange(128)[:, None, None] % 8 < 2, np.uint8(255), circle)
    for spoilt in (striped, np.minimum(circle, np.roll(circle, 50, 1)), np.full_like(circle, 255)):
        assert see(Image.fromarray(spoilt)) is None


def test_training_never_wishes_for_what_is_held_out():
    random = Random(0)
    assert not any(lessons.wish(random).is_held_out for _ in range(1000))


def test_the_recipe_writes_a_checkpoint_like_the_one_in_the_package(tmp_path):
    steps = [f"--{course}-steps=1" for course in ("autoencoder", "rough", "exact")]
    subprocess.run(
        [sys.executable, "-m", "recipes.shapes", tmp_path, *steps], cwd=Path(__file__).parents[1], check=True
    )
    made, shipped = Checkpoint(tmp_path), Checkpoint(PACKAGED["shapes"])
    assert (made.config, made.headers) == (shipped.config, shipped.headers)
    assert made.read_json("tokenizer.json") == shipped.read_json("tokenizer.json")
