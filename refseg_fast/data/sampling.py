"""Which expressions go in which batch. A plan follows from its seed alone, so a run can resume anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refseg_fast.data.records import Split


class Group(NamedTuple):
    """Expressions that share one pass over their image."""

    image: int
    expressions: list[int]
    """Positions in the image's scene."""
    seed: tuple[int, ...] = ()
    """For its augmentation."""
    turn: int = 0
    """Rises by one with each epoch, for augmentation that takes turns with a few views."""


class MicroBatch(NamedTuple):
    """One process's part of a batch, for one forward pass."""

    groups: list[Group]
    weight: float = 1
    """Of each expression's loss."""


@dataclass(frozen=True)
class TrainingPlan:
    """Global batches of `batch_size` expressions, in groups of up to `expressions_per_image`."""

    split: Split
    batch_size: int
    expressions_per_image: int
    one_per_object: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        objects = self.split.expression_objects
        return -(-(int(objects[-1]) + 1 if self.one_per_object else len(objects)) // self.batch_size)

    def epoch(self, number: int) -> np.ndarray:
        """`[E,3]` in the order of training: each expression's group, its image and its position there."""
        rng, counts = np.random.default_rng([self.seed, number]), self.split.expression_counts
        chosen = rng.permutation(self.split.expression_count)
        if self.one_per_object:
            chosen = rng.permutation(
                chosen[np.unique(self.split.expression_objects[chosen], return_index=True)[1]]
            )
        image_of = np.repeat(np.arange(len(counts)), counts)
        chosen = chosen[np.argsort(image_of[chosen], kind="stable")]
        images = image_of[chosen]
        rank_in_image = np.arange(len(chosen)) - np.searchsorted(images, images)
        groups = np.cumsum(rank_in_image % self.expressions_per_image == 0) - 1
        groups = rng.permutation(groups[-1] + 1)[groups]
        positions = chosen - (np.cumsum(counts) - counts)[images]
        return np.stack([groups, images, positions], 1)[np.argsort(groups, kind="stable")]

    def micro_batches(
        self, steps: range, passes: int = 1, rank: int = 0, world: int = 1
    ) -> Iterator[MicroBatch]:
        """`passes` of them for each step. Their weights make the processes' mean gradient the batch's."""
        epoch, order = -1, np.zeros(0)
        for step in steps:
            if step // self.steps_per_epoch != epoch:
                epoch = step // self.steps_per_epoch
                order = self.epoch(epoch)
            batch = order[step % self.steps_per_epoch * self.batch_size :][: self.batch_size]
            for part in np.array_split(np.array_split(batch, world)[rank], passes):
                # A process with nothing left must still take part in the backward pass.
                rows, weight = (part, world / len(batch)) if len(part) else (batch[:1], 0.0)
                runs = np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1)
                groups = []
                for run in runs:
                    group, image = run[0, :2].tolist()
                    # With the image's number in its turn, a batch holds views of every kind.
                    turn = self.seed + epoch + image
                    groups.append(Group(image, run[:, 2].tolist(), (self.seed, epoch, group), turn))
                yield MicroBatch(groups, weight)


def scoring_plan(split: Split, batch_size: int) -> list[MicroBatch]:
    """Every expression once, with whole images in each batch."""
    batches: list[MicroBatch] = []
    size = 0
    for image, count in enumerate(split.expression_counts.tolist()):
        if not batches or size + count > batch_size:
            batches.append(MicroBatch([]))
            size = 0
        batches[-1].groups.append(Group(image, list(range(count))))
        size += count
    return batches
