"""Splits in memory, for what the readers need not be asked: no target, ignored pixels and columns."""

from dataclasses import dataclass, field

import numpy as np

from refseg_fast.data.records import Expression, Scene, Split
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
