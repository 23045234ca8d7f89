"""Phrases in the manner of RefCOCO's, for photos whose objects are all masked.

They are looser and more varied than the phrases that `train` makes by itself, which must be true under
every reading. People say "left dog" of dogs that overlap, and ignore a speck in the distance.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from starter.colours import COLOURS

SMALLEST = 0.008
"""The share of the photo that an object needs to be asked for."""
OVERLOOKED = 8
"""An object this many times smaller than the one that is meant does not compete with it."""
GAP = 0.07
"""Between two centres, as a share of the photo's side."""

OTHER_NAMES = {
    "person": ["person", "person", "guy"],
    "bicycle": ["bike"],
    "motorcycle": ["motorbike", "bike"],
    "airplane": ["plane"],
    "couch": ["sofa"],
    "potted plant": ["plant"],
    "dining table": ["table"],
    "tv": ["monitor", "screen"],
    "laptop": ["computer"],
    "cell phone": ["phone"],
    "refrigerator": ["fridge"],
    "teddy bear": ["bear", "teddy"],
    "wine glass": ["glass"],
    "cup": ["drink", "glass"],
    "sports ball": ["ball"],
    "suitcase": ["luggage"],
    "handbag": ["bag", "purse"],
    "donut": ["doughnut"],
    "tennis racket": ["racket"],
    "baseball bat": ["bat"],
}
WORDINGS = {
    **{
        side: [f"{side} {{}}", f"{{}} on {side}", f"{{}} on the {side}", f"{{}} {side}", f"far {side} {{}}"]
        for side in ("left", "right")
    },
    **{f"second {s}": [f"second {{}} from {s}", f"{{}} second from the {s}"] for s in ("left", "right")},
    **{
        f"{end} {side}": [f"{end} {side} {{}}", f"{{}} in the {end} {side} corner"]
        for end in ("top", "bottom")
        for side in ("left", "right")
    },
    "top": ["top {}", "{} at the top", "upper {}"],
    "bottom": ["bottom {}", "{} at the bottom", "lower {}"],
    "middle": ["middle {}", "{} in the middle", "center {}"],
    "front": ["front {}", "{} in front", "closest {}"],
    "back": ["{} in back", "{} in the background", "back {}"],
    "big": ["big {}", "the biggest {}"],
    "small": ["small {}", "the smallest {}"],
}
_NEAR = ["{} next to the {}", "{} near the {}", "{} by the {}"]


class Thing(NamedTuple):
    """Its measures are shares of the photo."""

    name: str
    mask: str
    area: float
    x: float
    y: float
    foot: float
    """Its lowest row."""
    colours: dict[str, float]


def phrases_for(thing: Thing, photo: Sequence[Thing], rng: random.Random) -> list[str]:
    """Each picks out this one among all the photo's objects."""
    if thing.area < SMALLEST:
        return []
    seen = [other for other in photo if other is not thing and other.area * OVERLOOKED > thing.area]
    rivals = [other for other in seen if other.name == thing.name]
    places = list(_places_among(thing, rivals) if rivals else _places_alone(thing))
    phrases = [rng.choice(WORDINGS[place]).format(_spoken(thing.name, rng)) for place in places]
    if rivals and places and thing.area > 0.05 and rng.random() < 0.3:
        phrases.append(places[0].replace("second", "second from"))
    if colour := _own_colour(thing, rivals):
        phrases += [_coloured(thing.name, colour, rng) for _ in range(2 if rivals else 1)]
    if landmark := _landmark(thing, rivals, photo):
        phrases.append(rng.choice(_NEAR).format(thing.name, landmark.name))
    if not rivals:
        phrases.append(f"the {_spoken(thing.name, rng)}")
    return list(dict.fromkeys(phrases))


def absent_phrases(name: str, photo: Sequence[Thing], rng: random.Random) -> list[str]:
    """In the same forms as the others, so that the form does not give the answer away."""
    by_side, by_any = (
        rng.choice(WORDINGS[rng.choice(places)]) for places in (["left", "right"], [*WORDINGS])
    )
    forms = [by_any.format(name), _coloured(name, rng.choice(COLOURS), rng), f"the {name}"]
    if photo:
        forms.append(rng.choice(_NEAR).format(name, max(photo, key=lambda thing: thing.area).name))
    # Training mirrors only those photos of which some phrase names a side.
    return [name, by_side.format(name), rng.choice(forms)]


def _spoken(name: str, rng: random.Random) -> str:
    return rng.choice([name, name, *OTHER_NAMES.get(name, [])])


def _places_among(thing: Thing, rivals: list[Thing]) -> Iterator[str]:
    across, down = [thing.x - other.x for other in rivals], [thing.y - other.y for other in rivals]
    if min(map(abs, across)) > GAP:
        before, after = sum(gap > 0 for gap in across), sum(gap < 0 for gap in across)
        for side, passed in (("left", before), ("right", after)):
            if passed == 0:
                yield side
            elif passed == 1 and len(rivals) > 1:
                yield f"second {side}"
        if before and after and abs(thing.x - 0.5) < min(0.15, *(abs(other.x - 0.5) for other in rivals)):
            yield "middle"
    for end, sign in (("top", -1), ("bottom", 1)):
        if all(sign * gap > 2 * GAP for gap in down):
            yield end
        for side, way in (("left", -1), ("right", 1)):
            is_there = sign * (thing.y - 0.5) > 0.15 and way * (thing.x - 0.5) > 0.15
            if is_there and all(sign * dy + way * dx > 2 * GAP for dx, dy in zip(across, down, strict=True)):
                yield f"{end} {side}"
    for depth, size, sign in (("front", "big", 1), ("back", "small", -1)):
        ratio = min((thing.area / other.area) ** sign for other in rivals)
        if ratio > 1.3 and all(sign * (thing.foot - other.foot) > GAP for other in rivals):
            yield depth
        if ratio > 2:
            yield size


def _places_alone(thing: Thing) -> Iterator[str]:
    if abs(thing.x - 0.5) > 0.15:
        yield "left" if thing.x < 0.5 else "right"


def _own_colour(thing: Thing, rivals: list[Thing]) -> str | None:
    colour, share = max(thing.colours.items(), key=lambda item: item[1])
    # Skin is brown or orange, and shade makes anything gray.
    doubtful = ("gray", "brown", "orange") if thing.name == "person" else ("gray",)
    is_clear = share > (0.7 if colour in doubtful else 0.5 if colour in ("black", "white") else 0.4)
    return colour if is_clear and all(other.colours[colour] < share / 2.5 for other in rivals) else None


def _coloured(name: str, colour: str, rng: random.Random) -> str:
    if name != "person":
        return f"{colour} {name}"
    forms = ["{0} shirt", "{1} in {0}", "{1} in {0} shirt", "{1} wearing {0}", "{0} jacket", "{0} shirt {1}"]
    return rng.choice(forms).format(colour, _spoken(name, rng))


def _landmark(thing: Thing, rivals: list[Thing], photo: Sequence[Thing]) -> Thing | None:
    """The nearest object that is alone of its kind, if no rival is as near to it."""

    def distance(one: Thing, other: Thing) -> float:
        return math.hypot(one.x - other.x, one.y - other.y)

    names = [other.name for other in photo]
    alone = [o for o in photo if o is not thing and o.area > SMALLEST and names.count(o.name) == 1]
    nearest = min(alone, key=lambda other: distance(thing, other), default=None)
    if nearest is None or distance(thing, nearest) > 0.35:
        return None
    return nearest if all(distance(r, nearest) > 1.6 * distance(thing, nearest) for r in rivals) else None
