"""What a reader of a dataset's files hands over for preparation."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from refseg_fast.data.division import Division
from refseg_fast.data.formats.spellings import plain_name
from refseg_fast.errors import InputError


class UnknownSplit(InputError):
    """The dataset has no split of that name."""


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
    frame: tuple[int, int] | None = None
    """The height and width that the mask is drawn for, where the dataset says. It is scaled to the file's."""


class Source:
    """A dataset on disk."""

    names: tuple[str, ...] = ()
    """The values of `--dataset` that mean this layout."""
    partition: str | None = None
    upright = False
    """Whether masks go with the image as it is displayed. The public datasets' go with the stored pixels."""
    division: Division = "by_content"
    cuts_soft_edges = True

    def __init__(self, path: Path, dataset: str, partition: str | None) -> None:
        self.path, self.dataset = path, dataset

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        """The names of the datasets that this file or folder holds in this layout."""
        raise NotImplementedError

    def inputs(self, split: str | None) -> list[Path]:
        """The annotation files and image folders. Prepared data is cached under their paths."""
        return [self.path]

    def has_splits(self) -> bool:
        """Without them, `read` gives every object for any name, and preparation divides them."""
        return True

    def read(self, split: str | None) -> tuple[list[Annotation], list[str]]:
        """The split's objects, and notes for the user."""
        raise NotImplementedError

    def split_named(self, asked: str, existing: Iterable[str]) -> str:
        """The existing split that is meant."""
        names = sorted(set(existing))
        if asked in names:
            return asked
        for name in names:
            if plain_name(name) == plain_name(asked):
                return name
        dataset = f"{self.dataset} ({self.partition})" if self.partition else self.dataset
        raise UnknownSplit(f"{dataset} has no split {asked!r}: its splits are {', '.join(names)}")
