"""What a reader of a dataset's files hands over for preparation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from refseg_fast.data.division import Division
from refseg_fast.data.formats.spellings import plain_split
from refseg_fast.data.image_files import Size
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered

Draw = Callable[[Size], str]
"""From the image's height and width to a mask's RLE."""


class UnknownSplit(InputError):
    """The dataset has no split of that name."""


class Annotation(NamedTuple):
    """Some phrases, and what they name."""

    image: Path
    origin: str
    """Where it is written, for an error message."""
    sentences: list[tuple[str, str]]
    """An id and a text each."""
    mask: Draw | Sequence[Draw]
    """A list has one for each of several targets. An empty list says that there is no target."""
    mask_file: Path | None = None
    frame: Size | None = None
    """The height and width that the mask is drawn for, where the dataset says. It is scaled to the file's."""
    ignore: Draw | None = None
    """The pixels that neither the loss nor the scores count."""
    ignore_file: Path | None = None
    columns: Mapping[str, str] = {}
    photo_labels: frozenset[str] | None = None
    """Where the text is a category's name: every label that occurs in the photo."""
    is_complete: bool = True
    """Whether `mask` lists every object of that category, so that they can be compared."""


Reading = tuple[Sequence[Annotation | InputError], list[str]]
"""The annotations, with an error in the place of a file that is broken, and notes for the user."""


class Source:
    """A dataset on disk."""

    names: tuple[str, ...] = ()
    """The values of `--dataset` that mean this layout."""
    has_partitions = False
    partition: str | None = None
    upright = False
    """Whether masks go with the image as it is displayed. The public datasets' go with the stored pixels."""
    photos_to_be_a_category: int | None = None
    """Where the text is labels: in how many photos one must occur to count as absent from the others."""
    division: Division = "by_content"
    cuts_soft_edges = True

    def __init__(self, path: Path, dataset: str, partition: str | None) -> None:
        self.path, self.dataset = path, dataset

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        """The names of the datasets that this file or folder holds in this layout."""
        raise NotImplementedError

    def inputs(self, split: str | None) -> list[Path]:
        """The annotation files. Prepared data is cached under their paths."""
        return [self.path]

    def has_splits(self) -> bool:
        """Without them, `read` gives every object for any name, and preparation divides them."""
        return True

    def read(self, split: str | None) -> Reading:
        """With `split` None, all of the data."""
        raise NotImplementedError

    def photo_name(self, image: Path) -> str:
        """What chooses the photos to hold out. It stays the same when the dataset is moved."""
        return image.name

    def split_named(self, asked: str, existing: Iterable[str]) -> str:
        """The existing split that is meant."""
        names = sorted(set(existing))
        if asked in names:
            return asked
        for name in names:
            if plain_split(name) == plain_split(asked):
                return name
        dataset = f"{self.dataset} ({self.partition})" if self.partition else self.dataset
        raise UnknownSplit(f"{dataset} has no split {asked!r}: its splits are {', '.join(names)}")


def counted(counts: Mapping[str, int]) -> list[str]:
    """A note for each phrase whose count is not zero. `numbered` says how a phrase is written."""
    return [numbered(count, what) for what, count in counts.items() if count]
