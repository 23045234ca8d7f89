"""`refseg_fast.open_dataset`: a dataset as a sequence of samples, one for each expression."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from refseg_fast._torch_private import register_collation
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.division import Division
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.settings import from_settings
from refseg_fast.text.parsers import RULES


class Origin(NamedTuple):
    """What scores say of a sample's photo and split. It is small, as samples go to other processes."""

    dataset: str
    split: str
    image_key: int
    pixel_key: int


@dataclass(frozen=True, eq=False)
class Sample:
    """One phrase on one photo. Pixels are decoded when they are first read, so filtering by text is quick."""

    scene: Scene
    expression: Expression
    origin: Origin

    @property
    def id(self) -> str:
        """Unique in its dataset. `evaluate --masks` looks for a PNG of this name."""
        return self.expression.id

    @property
    def text(self) -> str:
        """The phrase."""
        return self.expression.text

    @property
    def no_target(self) -> bool:
        """Whether the phrase names nothing in the photo."""
        return self.expression.no_target

    @property
    def made(self) -> bool:
        """Whether the phrase was made from a category's name."""
        return self.expression.made

    @property
    def columns(self) -> Mapping[str, str]:
        """Its category and the table's extra columns, by which scores can be grouped."""
        return self.expression.columns

    @functools.cached_property
    def image(self) -> np.ndarray:
        """uint8 `[H,W,3]`."""
        return self.scene.image()

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """bool `[H,W]`."""
        return np.ascontiguousarray(self.scene.mask(self.expression.object) != 0)

    @functools.cached_property
    def ignore(self) -> np.ndarray | None:
        """bool `[H,W]`, true on the pixels that are not scored. None if all are."""
        ignored = self.scene.ignore(self.expression.object)
        return None if ignored is None else np.ascontiguousarray(ignored != 0)

    def __repr__(self) -> str:
        return f"Sample(id={self.id!r}, text={self.text!r})"


class SampleBatch(NamedTuple):
    """What a `DataLoader` makes of samples. Photos differ in size, so nothing is stacked."""

    id: list[str]
    text: list[str]
    image: list[Tensor]
    mask: list[Tensor]
    ignore: list[Tensor | None]


def _collated(samples: Sequence[Sample], **_: Any) -> SampleBatch:
    return SampleBatch(
        [sample.id for sample in samples],
        [sample.text for sample in samples],
        [torch.from_numpy(sample.image) for sample in samples],
        [torch.from_numpy(sample.mask) for sample in samples],
        [None if sample.ignore is None else torch.from_numpy(sample.ignore) for sample in samples],
    )


register_collation(Sample, _collated)


class Samples(Sequence[Sample]):
    """A split's samples, photo by photo. A slice of them is a list."""

    def __init__(self, split: Split, parser: str = RULES) -> None:
        self.split, self.parser = split, parser
        self._ends = np.cumsum(split.expression_counts)

    def __len__(self) -> int:
        return self.split.expression_count

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no sample {index} among {len(self):,}")
        number = operator.index(index) % len(self)
        image = int(np.searchsorted(self._ends, number, side="right"))
        return self._of_image(image)[number - self._ends[image]]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """A `DataLoader` calls this in its workers, which must decode whatever `collate_fn` then does."""
        samples = [self[index] for index in indices]
        for sample in samples:
            _ = sample.image, sample.mask, sample.ignore
        return samples

    def __iter__(self) -> Iterator[Sample]:
        for image in range(self.split.image_count):
            yield from self._of_image(image)

    def __repr__(self) -> str:
        return f"<{self.split.report(None)}>"

    def _of_image(self, image: int) -> list[Sample]:
        split, scene = self.split, self.split.scene(image)
        origin = Origin(split.dataset, split.name, int(split.image_keys[image]), int(split.pixel_keys[image]))
        return [Sample(scene, expression, origin) for expression in scene.expressions]


def open_dataset(
    path: str | Path | Sequence[str | Path] | None,
    dataset: str | None = None,
    split_by: str | None = None,
    split: str | None = None,
    *,
    made: bool = False,
    skip_broken: bool = False,
    parser: str = RULES,
    division: Division = "by_content",
) -> Samples:
    """Opens a dataset as a sequence of samples, one for each phrase.

    Args:
        path: A file or a folder that `--data` takes, or several. None is the generated shapes.
        dataset: Which of the folder's datasets, such as "refcoco+".
        split_by: Whose division of RefCOCO into splits, such as "umd".
        split: Such as "val". Without it, all of the data, the training split included.
        made: Adds the phrases that are made from category names.
        skip_broken: Leaves out the samples whose files are missing or broken.
        parser: A model's `tokenizer.parser`, which spares `score` from parsing the phrases again.
        division: A run's rule for holding out a part of a dataset that has no splits.

    Examples:
        >>> sample = refseg_fast.open_dataset(None, split="val")[0]
        >>> sample.image.shape, sample.mask.shape
        ((128, 128, 3), (128, 128))
    """
    settings = {"data": path, "dataset": dataset, "split_by": split_by, "skip_broken": skip_broken}
    config = from_settings(DataConfig, settings)
    return Samples(open_split(config, split, parser, division, made=made), parser)
