import collections
import dataclasses
import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from refseg_fast.data.batches import TrainingBatches, loading
from refseg_fast.data.sampling import Group, MicroBatch, TrainingPlan
from refseg_fast.data.shapes import COLOURS, shapes_split
from refseg_fast.errors import InputError
from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary


def split_of(images):
    """`images` lists each image's objects' numbers of expressions."""
    sizes = [size for objects in images for size in objects]
    arrays = {
        "expression_counts": np.array([sum(o) for o in images]),
        "expression_objects": np.repeat(range(len(sizes)), sizes),
    }
    return dataclasses.replace(shapes_split("val"), **arrays)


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
        planned = [
            part
            for rank in range(world)
            for part in plan.micro_batches(range(step, step + 1), passes, rank, world)
        ]
        assert len(planned) == passes * world
        assert all(part.groups and max(len(g.expressions) for g in part.groups) <= cap for part in planned)
        assert sum(s.weight * len(g.expressions) for s in planned for g in s.groups) == pytest.approx(world)
        for image, position in (
            (g.image, p) for s in planned if s.weight for g in s.groups for p in g.expressions
        ):
            objects = np.repeat(range(len(images[image])), images[image])
            drawn[image, objects[position] if one_per_object else position] += 1
    assert set(drawn.values()) == {1}
    assert len(drawn) == sum(len(objects) if one_per_object else sum(objects) for objects in images)


def test_augmentation_keeps_image_mask_and_words_together():
    split = shapes_split("train")
    vocabulary = WordVocabulary(split.words)
    batches, flips = TrainingBatches(split, Tokenizer(parsers.RULES, vocabulary, 20), 64, augment=True), 0
    for index in range(40):
        scene, batch = split.scene(index), batches[MicroBatch([Group(index, list(range(8)), (index,))])]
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


class Broken(TrainingBatches):
    def __getitem__(self, planned):
        raise InputError("photo.jpg is missing")


@pytest.mark.parametrize("kind", [TrainingBatches, Broken])
def test_loading_processes_end_with_their_block(kind):
    batches = kind(shapes_split("val"), Tokenizer(parsers.RULES, WordVocabulary([]), 20), 32)
    plan, before = [MicroBatch([Group(0, [0])])] * 9, set(multiprocessing.active_children())
    with pytest.raises(InputError, match=r"^photo\.jpg is missing$|^stop$") as caught:  # noqa: SIM117
        with loading(batches, plan, 1, torch.device("cpu")) as loaded:
            next(loaded)
            assert set(multiprocessing.active_children()) > before
            raise InputError("stop")
    assert (str(caught.value) == "stop") == (kind is TrainingBatches)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("small_shared_memory", [False, True])
def test_workers_need_no_shared_memory_where_it_is_small(monkeypatch, small_shared_memory):
    monkeypatch.setattr(
        "refseg_fast.data.batches.SHARED_BYTES_PER_WORKER", 2**60 if small_shared_memory else 0
    )
    split, plan = shapes_split("val"), [MicroBatch([Group(image, [0, 1])]) for image in range(3)]
    batches = TrainingBatches(split, Tokenizer(parsers.RULES, WordVocabulary(split.words), 9), 32)
    with loading(batches, plan, 1, torch.device("cpu")) as loaded:
        found = list(loaded)
    torch.testing.assert_close(found, [batches[planned] for planned in plan])
    assert all(batch.images.is_shared() != small_shared_memory for batch in found)
