import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from refseg_fast.data import parsers
from refseg_fast.data.batches import TrainingBatches, can_be_mirrored
from refseg_fast.data.records import Expression, Split
from refseg_fast.data.sampling import Group, Share, TrainingPlan
from refseg_fast.data.shapes import COLOURS, shapes_split
from refseg_fast.data.vocabulary import Vocabulary
from refseg_fast.models import model_preset


def split_of(images):
    """`images` lists each image's objects' numbers of expressions."""
    sizes = [size for objects in images for size in objects]
    arrays = {
        "expression_counts": np.array([sum(o) for o in images]),
        "expression_objects": np.repeat(range(len(sizes)), sizes),
    }
    return Split(name="", dataset="", word_counts=np.zeros(0), image_keys=np.zeros(0), words=[], **arrays)


small = st.integers(1, 4)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(small, min_size=1, max_size=3), min_size=1, max_size=6),
    st.integers(1, 9),
    small,
    small,
    small,
    st.booleans(),
)
def test_an_epoch_draws_everything_once_over_all_processes(
    images, batch_size, cap, passes, world, one_per_object
):
    plan = TrainingPlan(split_of(images), batch_size, cap, one_per_object, seed=1)
    drawn = collections.Counter()
    for step in range(plan.steps_per_epoch, 2 * plan.steps_per_epoch):
        shares = [
            share
            for rank in range(world)
            for share in plan.shares(range(step, step + 1), passes, rank, world)
        ]
        assert len(shares) == passes * world
        assert all(share.groups and max(len(g.expressions) for g in share.groups) <= cap for share in shares)
        assert sum(s.weight * len(g.expressions) for s in shares for g in s.groups) == pytest.approx(world)
        for image, position in (
            (g.image, p) for s in shares if s.weight for g in s.groups for p in g.expressions
        ):
            objects = np.repeat(range(len(images[image])), images[image])
            drawn[image, objects[position] if one_per_object else position] += 1
    assert set(drawn.values()) == {1}
    assert len(drawn) == sum(len(objects) if one_per_object else sum(objects) for objects in images)


def test_augmentation_keeps_image_mask_and_words_together():
    split = shapes_split("train")
    vocabulary = Vocabulary(split.words)
    batches, flips = TrainingBatches(split, vocabulary, model_preset("vlt", "tiny"), augment=True), 0
    for index in range(40):
        scene, batch = split.scene(index), batches[Share([Group(index, list(range(8)), (index,))])]
        for expression, tokens, mask in zip(
            scene.expressions, batch.expressions.tokens, batch.masks, strict=True
        ):
            colour = batch.images[0][:, mask == 255].float().mean(1)
            assert (colour - torch.tensor(COLOURS[scene.figures[expression.object].colour])).abs().max() < 20
            for side, sign in (("left", -1), ("right", 1)):
                if vocabulary.index[side] in tokens:
                    scene_columns = (batch.images[0] != 128).any(0).any(0).nonzero().float()
                    assert (mask.nonzero()[:, 1].float().mean() - scene_columns.mean()) * sign > 0
                    flips += side not in expression.text
    assert flips > 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [("leftmost cat", True), ("katze links", False), ("left 3 oclock", False), ("bright leftovers", False)],
)
def test_only_known_sides_are_mirrored(text, expected):
    assert can_be_mirrored([Expression("", text, parsers.parse_by_rules(text), 0)]) == expected


def test_encoding_cuts_words_and_their_edges():
    tokens, parents = Vocabulary(["a", "b"]).encode([(["a", "x", "b"], [2, 0, 2]), (["b"], [0])], max_words=2)
    assert (tokens.tolist(), parents.tolist()) == ([[2, 1], [3, 0]], [[-1, 0], [0, -1]])
