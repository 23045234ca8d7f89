"""Phrases for training that follow from the masks, where the only text is category names.

Each is true under every reading of its words, and of the mirrored photo once left and right are exchanged.
"""

import collections
import functools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from refseg_fast.data import masks
from refseg_fast.data.image_files import Size

Columns = Mapping[str, str]

SMALLEST_SHARE = 0.01
"""Of the photo. A smaller object is not asked for, though it still counts against the others."""
SIZE_RATIO = 2
LEAST_GAP = 0.1
"""Between two objects' centres, as a share of the photo's side."""
MOST_OVERLAP = 0.2
"""Of two objects' boxes along an axis, as a share of the shorter."""
MOST_PER_PHOTO = 4
NAMES_PER_ABSENCE = 5

_NAME = re.compile(r"[a-z]{2,}(?:[ -][a-z]{2,}){0,2}|t-shirt")
# A label with one of these is a description. Mirroring would not exchange other languages' sides.
_DESCRIBES = re.compile(
    r"\b(?:\w*(?:left|right)(?:most|hand)?|top(?:most)?|bottom(?:most)?|upper|lower|middle|cent(?:er|re|ral)"
    r"|(?:big|bigg|larg|small|tall|short|long|clos|near|farth|furth)e(?:r|st)|big|large|small|first|second|last"
    r"|front|back|other|the|an|on|in|at|of|to|by|with|near|behind|next|under|all|both|two|three"
    r"|link[se]\w?|recht[se]\w?|gauche|droite?|izquierd[ao]|derech[ao]|sinistr[ao]|destr[ao]|esquerd[ao]|direit[ao])\b"
)
# For each end of each axis: the wordings for an object that is alone in its half, and the one for any other.
_PLACES = {
    (0, -1): (["left {}", "{} on the left", "the {} on the left"], "leftmost {}"),
    (0, 1): (["right {}", "{} on the right", "the {} on the right"], "rightmost {}"),
    (1, -1): (["top {}", "{} at the top"], "topmost {}"),
    (1, 1): (["bottom {}", "{} at the bottom"], "bottommost {}"),
}


class Made(NamedTuple):
    text: str
    kind: str
    """One of position, size and absent."""
    name: str
    mask: str | None


class Labelled(NamedTuple):
    """One photo."""

    key: int
    names: dict[str, Columns]
    """Those that it is asked for, each with its columns."""
    labels: frozenset[str]
    """All that occur in it, also those without a mask of their own."""
    candidates: list[Made]


@functools.lru_cache(1 << 14)
def is_a_name(label: str) -> bool:
    return bool(_NAME.fullmatch(label)) and not _DESCRIBES.search(label)


def about_one_object(name: str, objects: Sequence[str], size: Size, rng: random.Random) -> Iterator[Made]:
    """`objects` are the masks of all that the name means in one photo."""
    areas = [masks.area(mask, size) for mask in objects]
    if len(objects) < 2 or not is_a_name(name) or min(areas) == 0:
        return
    boxes = [masks.box(mask, size) for mask in objects]
    for kind, wordings, index in (*_by_position(boxes, size), *_by_size(areas, boxes)):
        if areas[index] >= SMALLEST_SHARE * size[0] * size[1]:
            yield Made(rng.choice(wordings).format(name), kind, name, objects[index])


def _by_position(boxes: list[masks.Box], size: Size) -> Iterator[tuple[str, list[str], int]]:
    ends = {}
    for (axis, direction), (when_alone, otherwise) in _PLACES.items():
        # From the photo's centre towards that end, as shares of its side.
        side = size[1 - axis]
        spans = [sorted((box[axis + far] / side - 0.5) * direction for far in (0, 2)) for box in boxes]
        index = max(range(len(spans)), key=lambda number: sum(spans[number]))
        others = spans[:index] + spans[index + 1 :]
        if all(_lies_beyond(spans[index], other) for other in others):
            ends[axis, direction] = index
            is_alone = sum(spans[index]) > LEAST_GAP and all(sum(other) < 0 for other in others)
            yield "position", when_alone if is_alone else [otherwise], index
    if len(boxes) == 3 and (0, -1) in ends and (0, 1) in ends:
        (index,) = {0, 1, 2} - {ends[0, -1], ends[0, 1]}
        yield "position", ["middle {}", "{} in the middle"], index


def _lies_beyond(span: list[float], other: list[float]) -> bool:
    shorter = min(span[1] - span[0], other[1] - other[0])
    return other[1] - span[0] <= MOST_OVERLAP * shorter and (sum(span) - sum(other)) / 2 >= LEAST_GAP


def _by_size(areas: list[int], boxes: list[masks.Box]) -> Iterator[tuple[str, list[str], int]]:
    """By its box too, since an object that is half hidden has few pixels."""
    box_areas = [(right - left) * (bottom - top) for left, top, right, bottom in boxes]
    order = sorted(range(len(areas)), key=areas.__getitem__)
    smallest, biggest = order[0], order[-1]

    def outweighs(big: int, small: int) -> bool:
        return areas[big] >= SIZE_RATIO * areas[small] and box_areas[big] > box_areas[small]

    if all(outweighs(biggest, other) for other in order[:-1]):
        yield "size", ["the biggest {}", "biggest {}", "the largest {}"], biggest
    if all(outweighs(other, smallest) for other in order[1:]):
        yield "size", ["the smallest {}", "smallest {}"], smallest


def chosen(photos: Sequence[Labelled], photos_to_be_a_category: int) -> Iterator[list[tuple[Made, Columns]]]:
    """Each photo's made phrases. In all, they never outnumber the names."""
    counts = collections.Counter(name for photo in photos for name in photo.names)
    columns = {name: found for photo in photos for name, found in photo.names.items()}
    # Drawn as often as they occur, so that a name alone does not tell whether it is absent.
    askable = [
        name for name in counts.elements() if counts[name] >= photos_to_be_a_category and is_a_name(name)
    ]
    names = made = absences = 0
    for photo in photos:
        rng, phrases = random.Random(photo.key), []
        names += len(photo.names)
        if all(map(is_a_name, photo.labels)):
            # Beside a "black dog", the "left dog" may not be the leftmost of those labelled "dog".
            certain = [c for c in photo.candidates if not _is_part_of(c.name, photo.labels - {c.name})]
            phrases = rng.sample(certain, min(len(certain), MOST_PER_PHOTO, names - made))
            if made + len(phrases) < names and absences * NAMES_PER_ABSENCE < names:
                absent = _absent(photo, askable, rng)
                phrases, absences = phrases + absent, absences + len(absent)
        made += len(phrases)
        yield [(phrase, columns[phrase.name]) for phrase in phrases]


@functools.lru_cache(1 << 14)
def _words(label: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in re.split("[ -]", label))


def _is_part_of(name: str, labels: frozenset[str]) -> bool:
    return any(_words(name) <= _words(label) for label in labels)


def _absent(photo: Labelled, askable: list[str], rng: random.Random) -> list[Made]:
    """A photo with a "dog" may have a "black dog", and one with a "black dog" has a "dog"."""
    for name in rng.sample(askable, min(len(askable), 20)):
        if not any(_words(name) & _words(label) for label in photo.labels):
            return [Made(name, "absent", name, None)]
    return []
