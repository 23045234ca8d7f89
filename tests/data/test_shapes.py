import collections
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from refseg_fast.data.shapes import ANY_SHAPE, KINDS, PLACES, SIDE, ShapeScene, shapes_split
from refseg_fast.text.parsers import parse_by_rules


def fitting(figures, phrase):
    """Reads a phrase afresh, without the generator's own bookkeeping."""
    phrase, _, anchor = phrase.partition(" nearest ")
    place = next((place for place in PLACES if phrase.endswith(place)), "")
    said = set(phrase.removesuffix(place).split()) - {"the", *ANY_SHAPE}
    found = [f for f in figures if said <= {f.size, f.colour, f.shape}]
    if place:
        axis, direction = PLACES[place]
        found = [f for f in found if (f.centre[axis] - SIDE / 2) * direction > 0]
    if anchor:
        (landmark,) = fitting(figures, anchor)
        found = [min(found, key=lambda f: math.dist(f.centre, landmark.centre))]
    return found


def test_each_expression_is_true_of_exactly_one_object():
    split, kinds = shapes_split("train"), collections.Counter()
    for index in range(300):
        scene = split.scene(index)
        assert 3 <= len(scene.figures) <= 5
        assert len(scene.expressions) == split.expression_counts[index]
        assert sum(scene.mask(number) for number in range(len(scene.figures))).max() == 1
        for expression in scene.expressions:
            assert fitting(scene.figures, expression.text) == [scene.figures[expression.object]]
            assert set(expression.sentence.words) <= set(split.words)
            kinds[expression.kind] += 1
    assert kinds.keys() == KINDS.keys()
    assert min(kinds.values()) > 100


def test_a_mask_covers_its_colour_and_nothing_else():
    scene = ShapeScene("val", 3)
    for number, fill in enumerate(scene.fills):
        assert np.array_equal((scene.image() == fill).all(2), scene.mask(number))


def test_validation_scenes_are_unseen_and_repeatable():
    scenes = [tuple(ShapeScene(split, index).figures) for split in ("train", "val") for index in range(250)]
    assert len(set(scenes)) == 500
    assert tuple(ShapeScene("val", 0).figures) == scenes[250]


def test_rule_tree():
    assert parse_by_rules("square nearest the red triangle").parents == [0, 0, 4, 4, 1]
    assert parse_by_rules("the large circle on the left").parents == [2, 2, 2, 2, 5, 3]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["on", "of", "nearest", "the", "cat", "!", "猫"]), min_size=1, max_size=9))
def test_any_words_give_one_tree(words):
    parents = parse_by_rules(" ".join(words)).parents
    tops = list(range(len(words)))
    for _ in words:
        tops = [parents[word] for word in tops]
    assert len(set(tops)) == 1
