"""Splits in memory, for what the readers need not be asked: no target, ignored pixels and columns."""

from dataclasses import dataclass, field

import numpy as np

from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.scoring.samples import Samples
from refseg_fast.text.parsers import parse_by_rules


def box(top, left, bottom, right, size=(32, 48)):
    mask = np.zeros(size, np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


def phrase(id, text, object, **fields):
    return Expression(id, text, parse_by_rules(text), object, **fields)


@dataclass(eq=False)
class DrawnScene(Scene):
    name: str
    expressions: list
    masks: list
    ignored: dict = field(default_factory=dict)

    def image(self):
        return np.stack([self.masks[0] * 200, self.masks[-1] * 200, self.masks[0] * 0 + 40], 2)

    def mask(self, object):
        return self.masks[object]

    def ignore(self, object):
        return self.ignored.get(object)


class DrawnSplit(Split):
    def __init__(self, scenes, **fields):
        self.scenes = scenes
        count = sum(len(scene.expressions) for scene in scenes)
        super().__init__(
            name="val",
            dataset="drawn",
            fingerprint="drawn",
            expression_counts=np.array([len(scene.expressions) for scene in scenes]),
            expression_objects=np.arange(count),
            word_counts=np.ones(count, int),
            image_keys=np.arange(len(scenes)),
            pixel_keys=np.arange(len(scenes)),
            words=sorted({word for s in scenes for e in s.expressions for word in e.sentence.words}),
            **fields,
        )

    def scene(self, index):
        return self.scenes[index]


def general_samples():
    """Two photos of different sizes, with phrases for one object, for two and for none."""
    dog, other, small = box(0, 0, 10, 10), box(20, 20, 30, 30), (20, 20)
    dogs, cats = {"category": "dog"}, {"category": "cat"}
    park = DrawnScene(
        "photos/park.png",
        [
            phrase("0", "left dog", 0, columns=dogs),
            phrase("1", "both dogs", 1, columns=dogs),
            phrase("2", "third dog", 2, columns=dogs, no_target=True),
            phrase("3", "horse", 2, no_target=True),
        ],
        [dog, dog | other, dog * 0],
        {0: box(0, 8, 32, 20)},
    )
    night = DrawnScene(
        "photos/night.png",
        [
            phrase("4", "cat", 0, columns=cats | {"light": "dark"}),
            phrase("5", "white cat", 1, columns=cats | {"light": "dark"}, no_target=True),
        ],
        [box(0, 0, 5, 10, small), box(0, 0, 0, 0, small)],
        {1: box(10, 10, 20, 20, small)},
    )
    return Samples(DrawnSplit([park, night]))


def answer(image, texts):
    """For `general_samples`. The first and the last stray into ignored pixels alone."""
    edges = {
        "left dog": (0, 0, 10, 15),
        "both dogs": (0, 0, 10, 10),
        "horse": (0, 0, 5, 6),
        "white cat": (12, 12, 15, 15),
    }
    return np.stack([box(*edges.get(text, (0, 0, 0, 0)), image.shape[:2]) for text in texts]) != 0
