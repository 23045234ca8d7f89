"""The embedded dataset: generated scenes of 3 to 5 shapes. A scene depends on its split and number alone."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from refseg_fast.data.fingerprints import content_key, digest
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.errors import InputError
from refseg_fast.text.parsers import parse_by_rules

SIDE = 128
EXPRESSIONS_PER_SCENE = 8
SCENES = {"train": 20_000, "val": 250, "test": 1000}

COLOURS = {
    "red": (220, 50, 47),
    "green": (50, 170, 70),
    "blue": (50, 100, 230),
    "yellow": (235, 205, 50),
    "purple": (160, 70, 200),
    "white": (235, 235, 235),
}
SHAPES = ("circle", "square", "triangle")
RADII = {"small": (12, 14), "large": (19, 22)}
# The axis, and the direction along it.
PLACES = {"on the left": (0, -1), "on the right": (0, 1), "at the top": (1, -1), "at the bottom": (1, 1)}
ANY_SHAPE = ("shape", "object", "one")
# How often each kind of expression is drawn. An expression needs the attribute that its kind names.
KINDS = {"colour": 0.25, "shape": 0.2, "size": 0.2, "position": 0.25, "relation": 0.1}
# In pixels: by how much a position or a distance must be clear.
MARGIN = 10


class Figure(NamedTuple):
    size: str
    colour: str
    shape: str
    centre: tuple[float, float]
    radius: float


class Description(NamedTuple):
    """What a noun phrase says of a figure: the first fields of `Figure`, or None."""

    size: str | None
    colour: str | None
    shape: str | None

    def words(self, rng: random.Random) -> str:
        return " ".join(
            word for word in (self.size, self.colour, self.shape or rng.choice(ANY_SHAPE)) if word
        )


class ShapeScene(Scene):
    def __init__(self, split: str, index: int) -> None:
        self.name = f"{split}-{index}"
        rng = random.Random(self.name)
        candidates: list[tuple[str, str, int]] = []
        while len(candidates) < EXPRESSIONS_PER_SCENE:
            self.figures = _scatter(rng)
            candidates = list(_true_expressions(self.figures, rng))
        self.background = tuple(rng.randrange(15, 60) for _ in range(3))
        self.fills = [
            tuple(part + rng.randrange(-15, 16) for part in COLOURS[f.colour]) for f in self.figures
        ]
        # A weighted draw without replacement, in which a kind's weight is shared among its candidates.
        kinds = [kind for kind, _, _ in candidates]
        rates = {kind: share / max(kinds.count(kind), 1) for kind, share in KINDS.items()}
        candidates.sort(key=lambda candidate: rng.expovariate(rates[candidate[0]]))
        self.expressions = []
        for number, (kind, phrase, figure) in enumerate(candidates[:EXPRESSIONS_PER_SCENE]):
            text = rng.choice(("", "the ")) + phrase
            self.expressions.append(Expression(f"{index}_{number}", text, parse_by_rules(text), figure, kind))

    def image(self) -> np.ndarray:
        picture = Image.new("RGB", (SIDE, SIDE), self.background)
        for figure, fill in zip(self.figures, self.fills, strict=True):
            _draw(picture, figure, fill)
        return np.array(picture)

    def mask(self, object: int) -> np.ndarray:
        picture = Image.new("L", (SIDE, SIDE))
        _draw(picture, self.figures[object], 1)
        return np.array(picture)


@dataclass(kw_only=True)
class ShapeSplit(Split):
    def scene(self, index: int) -> ShapeScene:
        return ShapeScene(self.name, index)


def shapes_split(name: str) -> ShapeSplit:
    if name not in SCENES:
        raise InputError(f"the generated scenes have no split {name!r}: choose from {', '.join(SCENES)}")
    total = SCENES[name] * EXPRESSIONS_PER_SCENE
    words = ["the", "nearest", *COLOURS, *SHAPES, *RADII, *ANY_SHAPE, *" ".join(PLACES).split()]
    keys = np.array([content_key(f"shapes {name} {index}") for index in range(SCENES[name])])
    return ShapeSplit(
        name=name,
        dataset="shapes",
        fingerprint=digest(["shapes", name, SCENES[name]]),
        expression_counts=np.full(SCENES[name], EXPRESSIONS_PER_SCENE),
        # Scenes are made on demand, so objects and lengths are unknown here: each expression stands alone.
        expression_objects=np.arange(total),
        word_counts=np.zeros(0, int),
        image_keys=keys,
        pixel_keys=keys,
        words=list(dict.fromkeys(words)),
    )


def _draw(picture: Image.Image, figure: Figure, fill: int | tuple[int, ...]) -> None:
    # Radii are those of the circumscribed circle, so the polygons get more to look as large.
    draw, (x, y) = ImageDraw.Draw(picture), figure.centre
    if figure.shape == "circle":
        draw.circle((x, y), figure.radius, fill)
    elif figure.shape == "square":
        draw.regular_polygon((x, y, figure.radius * 1.25), 4, fill=fill)
    else:
        draw.regular_polygon((x, y + figure.radius * 0.2, figure.radius * 1.3), 3, fill=fill)


def _scatter(rng: random.Random) -> list[Figure]:
    count = rng.randint(3, 5)
    while True:
        figures: list[Figure] = []
        for _ in range(count):
            size = rng.choice(list(RADII))
            radius = rng.uniform(*RADII[size])
            for _ in range(20):
                centre = (
                    rng.uniform(1.2 * radius, SIDE - 1.2 * radius),
                    rng.uniform(1.2 * radius, SIDE - 1.2 * radius),
                )
                if all(math.dist(centre, f.centre) > 1.35 * (radius + f.radius) + 2 for f in figures):
                    figures.append(
                        Figure(size, rng.choice(list(COLOURS)), rng.choice(SHAPES), centre, radius)
                    )
                    break
        if len(figures) == count:
            return figures


def _true_expressions(figures: list[Figure], rng: random.Random) -> Iterator[tuple[str, str, int]]:
    """Kind, phrase and figure, for expressions that are true of exactly one figure."""
    fitting: dict[Description, list[int]] = {}
    for index, figure in enumerate(figures):
        for said in itertools.product(*((attribute, None) for attribute in figure[:3])):
            fitting.setdefault(Description(*said), []).append(index)
    for said, matches in fitting.items():
        if len(matches) > 1:
            yield from _by_position(figures, said, matches, rng)
            if said.shape and not said.size and not said.colour:
                yield from _by_relation(figures, said, matches, fitting, rng)
        elif said.size:
            if len(fitting[said._replace(size=None)]) > 1:
                yield "size", said.words(rng), matches[0]
        elif said.colour and len(fitting[said._replace(colour=None)]) > 1:
            yield "colour", said.words(rng), matches[0]
        elif said.shape and not said.colour:
            yield "shape", said.words(rng), matches[0]


def _by_position(
    figures: list[Figure], said: Description, matches: list[int], rng: random.Random
) -> Iterator[tuple[str, str, int]]:
    for phrase, (axis, direction) in PLACES.items():
        reach = sorted(((figures[index].centre[axis] - SIDE / 2) * direction, index) for index in matches)
        # It is alone in that half of the scene, so every reading of the words agrees.
        if reach[-1][0] > MARGIN and reach[-2][0] < 0:
            yield "position", f"{said.words(rng)} {phrase}", reach[-1][1]


def _by_relation(
    figures: list[Figure],
    said: Description,
    matches: list[int],
    fitting: dict[Description, list[int]],
    rng: random.Random,
) -> Iterator[tuple[str, str, int]]:
    for index, anchor in enumerate(figures):
        named = Description(None, anchor.colour, anchor.shape)
        if index not in matches and len(fitting[named]) == 1:
            distances = sorted((math.dist(figures[match].centre, anchor.centre), match) for match in matches)
            if distances[1][0] - distances[0][0] > 2 * MARGIN:
                yield "relation", f"{said.words(rng)} nearest the {named.words(rng)}", distances[0][1]
