"""What a reader of a dataset's files hands over for preparation."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from refseg_fast.errors import InputError


class Annotation(NamedTuple):
    """One object."""

    image: Path
    origin: str
    """Where it is written, for an error message."""
    sentences: list[tuple[str, str]]
    """An id and a text each."""
    mask: Callable[[tuple[int, int]], str]
    """From the image's height and width to the mask's RLE."""
    mask_file: Path | None = None


class Source:
    """A dataset on disk."""

    names: tuple[str, ...] = ()
    """The values of `--dataset` that mean this layout."""
    partition: str | None = None
    upright = False
    """Whether masks go with the image as it is displayed. The public datasets' go with the stored pixels."""

    def __init__(self, path: Path, dataset: str, partition: str | None) -> None:
        self.path, self.dataset = path, dataset

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        """The names of the datasets that this file or folder holds in this layout."""
        raise NotImplementedError

    def inputs(self, split: str) -> list[Path]:
        """The annotation files and image folders. Prepared data is cached under their paths."""
        return [self.path]

    def read(self, split: str) -> tuple[list[Annotation], list[str]]:
        """The split's objects, and notes for the user."""
        raise NotImplementedError

    def unknown_split(self, split: str, existing: Iterable[str]) -> InputError:
        name = f"{self.dataset} ({self.partition})" if self.partition else self.dataset
        return InputError(f"{name} has no split {split!r}: its splits are {', '.join(sorted(set(existing)))}")
