"""From the user's --data and --dataset to a split."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refseg_fast.data.cache import cached_split
from refseg_fast.data.division import Division
from refseg_fast.data.formats import FORMATS, Source
from refseg_fast.data.formats.source import UnknownSplit
from refseg_fast.data.formats.unknown import not_a_dataset
from refseg_fast.data.mixture import mixed
from refseg_fast.data.records import Split
from refseg_fast.data.shapes import shapes_split
from refseg_fast.errors import InputError
from refseg_fast.settings import user_path
from refseg_fast.text.parsers import RULES

GENERATED = "shapes"


@dataclass(kw_only=True)
class DataConfig:
    """A dataset, or several.

    Attributes:
        data: Files or folders: COCO, LabelMe, a table, or the refer layout. Without it, generated shapes.
        dataset: In a folder of several: refcoco, refcocog, referit or another. By default, the first there.
        split_by: The refer layout's partition, such as umd or google. By default unc, and umd for refcocog.
        skip_broken: Leaves out, and counts, samples whose files are missing or broken.
    """

    data: str | list[str] | None = None
    dataset: str | None = None
    split_by: str | None = None
    skip_broken: bool = False

    def __post_init__(self) -> None:
        if self.data is not None:
            paths = [os.fspath(path) for path in _paths(self.data)]
            self.data = paths[0] if len(paths) == 1 else paths

    def each(self) -> list["DataConfig"]:
        """One for each path. `dataset` and `split_by` go to those that they can mean."""
        if not isinstance(self.data, list):
            return [self]
        configs = []
        for path in self.data:
            present = {name.lower(): reader for name, reader in _datasets_at(_located(path))}
            dataset = self.dataset if str(self.dataset).lower() in present else None
            reader = present[dataset.lower()] if dataset else next(iter(present.values()), Source)
            split_by = self.split_by if reader.has_partitions else None
            configs.append(dataclasses.replace(self, data=path, dataset=dataset, split_by=split_by))
        for name in ("dataset", "split_by"):
            if getattr(self, name) and not any(getattr(config, name) for config in configs):
                raise InputError(f"--{name} {getattr(self, name)} fits no path of --data: leave it out")
        return configs


def _paths(data: object) -> list[Any]:
    paths = list(data) if isinstance(data, list | tuple) and data else [data]
    for path in paths:
        if path == "":
            raise InputError("data is empty: give it a value, or leave it out")
        user_path(path, "data")
    return paths


def absolute_paths(data: object) -> str | list[str] | None:
    """A setting's value, as a run stores it."""
    return DataConfig(data=[str(user_path(path, "data").absolute()) for path in _paths(data)]).data


def open_split(
    config: DataConfig,
    split: str | None,
    parser: str = RULES,
    division: Division = "by_content",
    *,
    made: bool = False,
) -> Split:
    """With `split` None, all of the data. The default parser needs no spaCy.

    `division` says what to make of a dataset without splits. `made` adds the phrases that are made from
    category names, and the absent categories. Of several datasets, it joins those that have the split.
    """
    if isinstance(config.data, list):
        found = open_in_each(config, split, parser, division, made=made)
        return mixed(split or "all", [part for part in found if part])
    source = open_source(config)
    if source is None:
        return shapes_split(split or "all")
    source.division = "whole" if split is None else division
    # 0.1.0 took such masks for broken, and its runs must go on with the samples that they had.
    source.cuts_soft_edges = not (division == "by_name" and config.skip_broken)
    return cached_split(source, split, parser, skip_broken=config.skip_broken, made=made)


def open_in_each(
    config: DataConfig, split: str | None, parser: str, division: Division, *, made: bool = False
) -> list[Split | None]:
    """None for a dataset that has no such split. One of them must."""
    parts: list[Split | None] = []
    errors = []
    for single in config.each():
        try:
            parts.append(open_split(single, split, parser, division, made=made))
        except UnknownSplit as error:
            parts.append(None)
            errors.append(str(error))
    if not any(parts):
        raise UnknownSplit("; ".join(errors))
    return parts


def default_dataset(data: object) -> str | None:
    """What the first path gives without `--dataset`. A wrong `data` is refused where it is opened."""
    first = data[0] if isinstance(data, list) and data else data
    found = _datasets_at(_located(first)) if isinstance(first, str | Path) else ()
    return next((name for name, _ in found), None)


def _located(data: str | Path) -> Path:
    path = user_path(data, "data").absolute()
    # A dataset is named after its folder, and looks into the one above.
    return path.resolve() if path.name == ".." else path


def _datasets_at(path: Path) -> Iterator[tuple[str, type[Source]]]:
    """Lazily, as each reader looks through the folder."""
    if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113 - Path's fail on a long name
        for reader in FORMATS:
            yield from ((name, reader) for name in reader.datasets_at(path))


def open_source(config: DataConfig) -> Source | None:
    """The reader of one path. None for the generated shapes."""
    if config.data is None:
        if config.dataset or config.split_by:
            raise InputError("--dataset and --split_by need --data, the folder that holds the dataset")
        return None
    assert isinstance(config.data, str)
    path = _located(config.data)
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{config.data} does not exist: --data is a dataset's folder or its annotation file")
    found = _named(path, config) if config.dataset else next(_datasets_at(path), None)
    if found is None:
        raise not_a_dataset(path)
    dataset, reader = found
    if config.split_by and not reader.has_partitions and dataset not in reader.names:
        raise InputError(f"{config.data} is a dataset of its own: leave out --dataset and --split_by")
    source = reader(path, dataset, config.split_by)
    # A checkpoint tells the generated scenes by their name.
    source.dataset += "/" if dataset == GENERATED else ""
    return source


def _named(path: Path, config: DataConfig) -> tuple[str, type[Source]]:
    if path.is_file():
        raise InputError(f"{config.data} is a dataset of its own: leave out --dataset and --split_by")
    names = []
    # A reader that is asked for by name says best what it lacks.
    for found in (_datasets_at(path), ((name, reader) for reader in FORMATS for name in reader.names)):
        for name, reader in found:
            if name.lower() == str(config.dataset).lower():
                return name, reader
            names.append(name)
    raise InputError(f"unknown dataset {config.dataset!r}: choose from {', '.join(dict.fromkeys(names))}")
