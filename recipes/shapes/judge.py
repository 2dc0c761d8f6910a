"""Reads a picture's shape, colours and place from its pixels, and sets the examination."""

from dataclasses import replace
from random import Random

import numpy as np
from PIL.Image import Image

from recipes.shapes.lessons import Wish
from recipes.shapes.scenes import COLOURS, PLACES, SHAPES

LEAST_OVERLAP = 0.85


def see(image: Image) -> Wish | None:
    """None, unless the picture is one clean shape of one colour."""
    pixels = np.asarray(image.convert("RGB"), float)
    names = np.square(pixels[:, :, None] - np.array(list(COLOURS.values()))).sum(-1).argmin(-1)
    background = np.bincount(np.concatenate([names[0], names[-1], names[:, 0], names[:, -1]])).argmax()
    if (names != background).sum() < 0.01 * names.size:
        return None
    colour = np.bincount(names[names != background]).argmax()
    mask = names == colour
    if mask.sum() < 0.75 * (names != background).sum():
        return None
    rows, columns = (np.flatnonzero(mask.sum(axis) > 1) for axis in (1, 0))
    top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
    y = (np.arange(mask.shape[0])[:, None] + 0.5 - (top + bottom) / 2) / ((bottom - top) / 2)
    x = (np.arange(mask.shape[1]) + 0.5 - (left + right) / 2) / ((right - left) / 2)
    ideals = (x**2 + y**2 <= 1, (abs(x) <= 1) & (abs(y) <= 1), (2 * abs(x) <= y + 1) & (y <= 1))
    overlaps = [(ideal & mask).sum() / (ideal | mask).sum() for ideal in ideals]
    if max(overlaps) < LEAST_OVERLAP:
        return None
    middle = ((left + right) / 2 / mask.shape[1], (top + bottom) / 2 / mask.shape[0])
    way = tuple(int(share > 0.6) - int(share < 0.4) for share in middle)
    place = next(name for name, its_way in PLACES.items() if its_way == way)
    return Wish(SHAPES[np.argmax(overlaps)], list(COLOURS)[colour], list(COLOURS)[background], place)


def prompts(count: int) -> list[tuple[str, Wish]]:
    """Every fifth has a pair of words that training held out."""
    random, made = Random(1), list[tuple[str, Wish]]()
    while len(made) < count:
        colour, background = random.sample(list(COLOURS), 2)
        wish = Wish(
            random.choice(SHAPES), colour, random.choice([background, "white"]), random.choice([*PLACES, "middle"])
        )
        if wish.colour != wish.background and wish.is_held_out == (len(made) % 5 == 0):
            place = f" on the {wish.place}" * (wish.place != "middle")
            ground = f" on a {wish.background} background" * (wish.background != "white")
            made.append((f"a {wish.colour} {wish.shape}{place}{ground}", wish))
    return made


def edit_of(wish: Wish, index: int) -> tuple[str, Wish]:
    """An instruction, and what it should make of a picture. Of five, two change the colour."""
    random = Random(index)
    colour = random.choice([name for name in COLOURS if name not in (wish.colour, wish.background)])
    shape = random.choice([name for name in SHAPES if name != wish.shape])
    place = random.choice([name for name in list(PLACES)[:5] if name != wish.place])
    return [
        (f"make it {colour}", replace(wish, colour=colour)),
        (f"turn the {wish.shape} {colour}", replace(wish, colour=colour)),
        (f"make the background {colour}", replace(wish, background=colour)),
        (f"make it a {shape}", replace(wish, shape=shape)),
        (f"move it to the {place}", replace(wish, place=place)),
    ][index // 5 % 5]
