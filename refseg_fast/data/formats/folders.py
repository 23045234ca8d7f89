"""Datasets that are one annotation file, or a folder of them whose names say their splits."""

import collections
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from refseg_fast.data.formats.source import Source
from refseg_fast.data.formats.spellings import plain_split, split_in
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered

DEPTH = 3


def walk(folder: Path, depth: int = DEPTH) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files' names, less what is hidden. A depth of 1 is the folder alone."""
    for name, folders, files in os.walk(folder, followlinks=True):
        is_last = len(Path(name).parts) - len(folder.parts) + 1 >= depth
        folders[:] = [] if is_last else sorted(f for f in folders if _is_worth_a_look(Path(name, f)))
        yield Path(name), [file for file in files if not file.startswith(".")]


def _is_worth_a_look(folder: Path) -> bool:
    leads_back = folder.is_symlink() and folder.parent.resolve().is_relative_to(os.path.realpath(folder))
    return not leads_back and not folder.name.startswith((".", "__MACOSX"))


def files_under(folder: Path, suffixes: tuple[str, ...], depth: int = DEPTH) -> Iterator[Path]:
    for parent, names in walk(folder, depth):
        yield from (parent / name for name in sorted(n for n in names if n.lower().endswith(suffixes)))


class FileSource(Source):
    """A file that is given alone is read whatever it is called, and its name says nothing of a split."""

    suffixes: tuple[str, ...]
    """Of the files to look at in a folder."""
    has_shards = False
    """Whether one split may be in several files."""

    @classmethod
    def reads(cls, file: Path) -> bool:
        """Whether the file has this layout, by a look that takes far less time than reading it."""
        raise NotImplementedError

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        files = [path] if path.is_file() else files_under(path, cls.suffixes)
        return [path.name] if any(map(cls.reads, files)) else []

    def annotation_files(self) -> list[Path]:
        """Those in the folder."""
        return [file for file in files_under(self.path, self.suffixes) if self.reads(file)]

    def names_for(self, file: Path) -> list[str]:
        """The names that could say the file's split, the most telling first."""
        return [file.stem, *file.relative_to(self.path).parts[-2::-1]]

    @functools.cached_property
    def splits(self) -> dict[Path, str]:
        """Each file's split, or "" for all of them."""
        if self.path.is_file():
            return {self.path: ""}
        names = {file: self.names_for(file) for file in self.annotation_files()}
        splits = {file: next(filter(None, map(split_in, names[file])), "") for file in names}
        if any(splits.values()):
            splits = {file: split or [*names[file], "default"][0] for file, split in splits.items()}
            splits = _without_years(splits)
        if not self.has_shards:
            _refuse_rivals(self.path, splits)
        # A training split alone leaves validation to us.
        return dict.fromkeys(splits, "") if set(splits.values()) == {"train"} else splits

    def has_splits(self) -> bool:
        return any(self.splits.values())

    def inputs(self, split: str | None) -> list[Path]:
        if split is None or not any(self.splits.values()):
            return list(self.splits)
        chosen = plain_split(self.split_named(split, self.splits.values()))
        return [file for file, name in self.splits.items() if plain_split(name) == chosen]

    def other_splits(self, split: str | None) -> list[str]:
        """Notes on the files that neither this split nor training's defaults read."""
        read = ("", "train", "val", plain_split(split or ""))
        counts = collections.Counter(name for name in self.splits.values() if plain_split(name) not in read)
        return [
            numbered(count, "[file is|files are]") + f" in split {name!r}"
            for name, count in counts.items()
            if split
        ]

    def id_prefix(self, file: Path) -> str:
        """Keeps ids apart across splits."""
        return f"{self.splits[file]}_" if self.splits[file] else ""


def _without_years(splits: dict[Path, str]) -> dict[Path, str]:
    """COCO's "train2017" is "train", unless there is a "train2014" too."""
    short = {name: re.sub(r"(?<=[a-z])20\d\d$", "", name) for name in splits.values()}
    counts = collections.Counter(short.values())
    return {file: short[name] if counts[short[name]] == 1 else name for file, name in splits.items()}


def _refuse_rivals(folder: Path, splits: dict[Path, str]) -> None:
    first: dict[str, Path] = {}
    for file, split in splits.items():
        if first.setdefault(split, file) != file:
            raise InputError(
                f"{folder} holds both {first[split].relative_to(folder)} and {file.relative_to(folder)}: "
                "give --data the file that you mean, or several files"
            )
