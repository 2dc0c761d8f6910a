"""Makes up prompts and edits, in many wordings, with the scenes that answer them."""

import re
from dataclasses import dataclass, replace
from random import Random

from recipes.shapes.scenes import COLOURS, PLACES, SHAPES, Colour, Scene

SYNONYMS = {
    "circle": ["ball", "dot", "disc", "circles"],
    "square": ["box", "rectangle", "squares"],
    "triangle": ["pyramid", "triangles"],
    "grey": ["gray"],
    "purple": ["violet"],
    "middle": ["center", "centre"],
    "top": ["upper"],
    "bottom": ["lower"],
    "small": ["little", "tiny"],
    "big": ["large", "huge"],
    "colour": ["color"],
}
OPENINGS = ["", "", "", "", "draw", "please draw", "draw me", "a picture of", "an image of", "can you paint", "make"]
PLACINGS = ["on the {}", "on the {}", "at the {}", "in the {}", "to the {}", "in the {} corner", "on the {} side"]
GROUNDS = ["on a {} background", "on a {} background", "with a {} background", "on {}", ", {} background"]
EDITS = {
    "colour": [
        *["make it {}"] * 4,
        *("turn it {}", "paint it {}", "colour it {}", "now {}", "change the colour to {}", "change it to {}"),
        *("make the {it} {}", "make the {it} {}", "turn the {it} {}", "change its colour to {}"),
    ],
    "background": [
        *["make the background {}"] * 3,
        *("change the background to {}", "put it on a {} background", "{} background", "give it a {} background"),
    ],
    "shape": ["make it a {}", "make it a {}", "turn it into a {}", "change it to a {}", "turn the {it} into a {}"],
    "place": ["move it to the {}", "move it {}", "put it on the {}", "move the {it} to the {}"],
}
UNKNOWN = "xyz"  # stands for every word that the tokenizer lacks
# No training prompt has both words of a pair, and neither has its picture.
HELD_OUT = [("orange", "square"), ("purple", "triangle"), ("pink", "circle"), ("triangle", "bottom right")]


@dataclass(frozen=True)
class Wish:
    shape: str
    colour: str
    background: str = "white"
    place: str = "middle"
    size: str = ""

    @property
    def is_held_out(self) -> bool:
        return any({*pair} <= {self.shape, self.colour, self.place} for pair in HELD_OUT)


@dataclass(frozen=True)
class Edit:
    before: Scene
    caption: str  # the prompt that might have drawn it
    instruction: str
    after: Scene


def vocabulary() -> list[str]:
    phrases = [*COLOURS, *SHAPES, *PLACES, *SYNONYMS, *OPENINGS, *PLACINGS, *GROUNDS, "an shape please . !"]
    phrases += [phrase for some in (*SYNONYMS.values(), *EDITS.values()) for phrase in some]
    return sorted(set(re.findall(r"\w+|[.,!]", " ".join(phrases))))


def wish(random: Random) -> Wish:
    while True:
        made = Wish(
            random.choice(SHAPES),
            random.choice([*COLOURS, *list(COLOURS)[:4]]),
            "white" if random.random() < 0.45 else random.choice(list(COLOURS)),
            "middle" if random.random() < 0.3 else random.choice([*PLACES, *list(PLACES)[1:5]]),
            random.choices(["", "small", "big"], [8, 1, 1])[0],
        )
        if made.colour != made.background and not made.is_held_out:
            return made


def scene_of(wished: Wish, random: Random, is_exact: bool) -> Scene:
    """Unless it is exact, chance decides a little of the size and the place."""
    play = 0 if is_exact else 1
    across, down = PLACES[wished.place]
    radius = {"": 0.22, "small": 0.14, "big": 0.3}[wished.size] * (1.2 if wished.place == "middle" else 0.95)
    radius += play * random.uniform(-0.01, 0.01)
    x, y = (0.5 + way * (0.45 - radius) + play * random.uniform(-0.012, 0.012) for way in (across, down))
    return Scene(wished.shape, COLOURS[wished.colour], COLOURS[wished.background], x, y, radius)


def prompt_of(wished: Wish, random: Random) -> str:
    """It may leave out the shape or the colour, so that any wording draws something."""
    colour, shape = wished.colour * (random.random() > 0.04), wished.shape
    shape = random.choice(["shape", UNKNOWN]) if random.random() < 0.04 else shape
    article = random.choices(["a", "an", "the", ""], [12, 2, 1, 3])[0]
    details = [
        random.choice(PLACINGS).format(wished.place) * (wished.place != "middle" or random.random() < 0.15),
        random.choice(GROUNDS).format(wished.background) * (wished.background != "white" or random.random() < 0.15),
    ][:: -1 if random.random() < 0.2 else 1]
    return _vary(" ".join([random.choice(OPENINGS), article, wished.size, colour, shape, *details]), random)


def edit(random: Random, is_exact: bool) -> Edit:
    kind = random.choices(list(EDITS), [8, 3, 4, 5] if is_exact else [10, 4, 3, 3])[0]
    first = wish(random)
    while True:
        value = getattr(wish(random), kind) if kind != "background" else random.choice(list(COLOURS))
        second = replace(first, **{kind: value})
        if second.colour != second.background and not second.is_held_out:
            break
    before = scene_of(first, random, is_exact)
    if kind != "place" and not (is_exact and kind == "shape") and random.random() < 0.5:
        before = _as_anyone_might_draw(before, random)
    if kind == "place":
        after = scene_of(second, random, is_exact)
    elif kind == "shape":
        after = replace(before, shape=value)
    else:
        after = (
            replace(before, colour=COLOURS[value]) if kind == "colour" else replace(before, background=COLOURS[value])
        )
    it = random.choice([first.shape, first.shape, "shape", f"{first.colour} {first.shape}"])
    instruction = random.choice(["", "", "", "", "", "please ", "now "]) + random.choice(EDITS[kind]).format(
        value, it=it
    )
    return Edit(before, prompt_of(first, random), _vary(instruction, random), after)


def near_miss(scene: Scene, random: Random) -> Scene:
    x, y = (place + random.gauss(0, 0.02) for place in (scene.x, scene.y))
    return replace(scene, shape=random.choice(SHAPES), x=x, y=y, radius=scene.radius * random.uniform(0.9, 1.1))


def _as_anyone_might_draw(scene: Scene, random: Random) -> Scene:
    def tinted(colour: Colour) -> Colour:
        return tuple(min(255, max(0, level + random.gauss(0, 22))) for level in colour)

    radius = random.uniform(0.13, 0.4)
    x, y = (random.uniform(radius, 1 - radius) for _ in range(2))
    background = tinted(scene.background) if random.random() < 0.3 else scene.background
    return Scene(scene.shape, tinted(scene.colour), background, x, y, radius)


def _vary(text: str, random: Random) -> str:
    words = [
        random.choice(SYNONYMS[word]) if word in SYNONYMS and random.random() < 0.2 else word for word in text.split()
    ]
    while random.random() < 0.2:
        words.insert(random.randint(0, len(words)), UNKNOWN)
    return " ".join(words) + random.choices(["", ".", "!", " please"], [14, 4, 1, 1])[0]
