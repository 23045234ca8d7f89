"""A table with our columns, whatever file it is in: `image`, `text` and `mask`, and optional ones."""

import ast
import collections
import contextlib
import functools
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from refseg_fast.data import masks, units
from refseg_fast.data.cache_folder import is_extracted
from refseg_fast.data.formats.folders import FileSource, files_under
from refseg_fast.data.formats.source import Annotation, Draw, Reading
from refseg_fast.data.formats.spellings import (
    COLUMNS,
    is_near_miss,
    plain_name,
    plain_split,
    split_in,
    with_our_columns,
)
from refseg_fast.data.image_files import Size
from refseg_fast.data.mask_files import MaskValue, read_mask_file
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered
from refseg_fast.text.parsers import clean_text

Entry = dict[str, Any]

MAX_LINE = 16_000_000
_LONGEST_COLUMN = 200
_YES, _NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "none", "nan", "")


class Row(NamedTuple):
    file: Path
    number: int
    entry: Entry


class TableSource(FileSource):
    upright = True
    row_name = "line"

    def entries(self, file: Path) -> Iterator[tuple[int, Entry]]:
        """The rows as they are written, each with its number."""
        raise NotImplementedError

    def normalised(self, entry: Entry) -> Entry:
        """With our names for the columns, and the values as JSON would give them."""
        return with_our_columns(entry)

    def annotation_files(self) -> list[Path]:
        # One that is named as a split belongs to the dataset even if it is damaged.
        return [f for f in files_under(self.path, self.suffixes) if split_in(f.stem) or self.reads(f)]

    def has_splits(self) -> bool:
        return super().has_splits() or any(row.entry["split"] for row in self._rows_of(self.splits))

    def photo_name(self, image: Path) -> str:
        return image.name if is_extracted(image) else os.path.relpath(image, next(iter(self.splits)).parent)

    def read(self, split: str | None) -> Reading:
        files = self.inputs(split)
        rows = every_row = self._rows_of(files)
        if not rows:
            raise InputError(f"{files[0]} is empty: give it a {self.row_name} for each object")
        notes = self.other_splits(split)
        if split and not any(self.splits.values()) and any(row.entry["split"] for row in rows):
            rows, notes = self._rows_in(split, rows)
        reach = units.reach_of(row.entry["mask"] for row in every_row if isinstance(row.entry["mask"], list))
        # Rows are numbered on through a split's files.
        offsets, ends = {}, collections.Counter[str]()
        for file in files:
            offsets[file] = ends[self.splits[file]]
            ends[self.splits[file]] += max((row.number for row in self._rows[file]), default=0)
        return [self._annotation(row, offsets[row.file] + row.number, reach) for row in rows], notes

    def error(self, file: Path, number: int, problem: object) -> InputError:
        return InputError(f"{file}, {self.row_name} {number}: {problem}")

    @functools.cached_property
    def _rows(self) -> dict[Path, list[Row]]:
        """Of the files that have been read."""
        return {}

    def _rows_of(self, files: Iterable[Path]) -> list[Row]:
        for file in files:
            if file not in self._rows:
                self._rows[file] = [self._row(file, number, entry) for number, entry in self.entries(file)]
        return [row for file in files for row in self._rows[file]]

    def _row(self, file: Path, number: int, entry: Entry) -> Row:
        try:
            entry = _checked(self.normalised(entry))
        except InputError as error:
            raise self.error(file, number, error) from None
        if self.splits[file] and plain_split(entry["split"]) not in ("", plain_split(self.splits[file])):
            problem = f"the split is {entry['split']!r}, and the file's name says {self.splits[file]!r}"
            raise self.error(file, number, f"{problem}: make them agree, or give --data this file alone")
        return Row(file, number, entry)

    def _rows_in(self, split: str, rows: list[Row]) -> tuple[list[Row], list[str]]:
        spelling = str if self.division == "by_name" else functools.cache(plain_split)
        groups = collections.defaultdict(list)
        for row in rows:
            if not row.entry["split"]:
                problem = f'no "split", though other {self.row_name}s have one: give it on all or none'
                raise self.error(row.file, row.number, problem)
            groups[spelling(row.entry["split"])].append(row)
        written = {name: group[0].entry["split"] for name, group in groups.items()}
        chosen, notes = spelling(self.split_named(split, written.values())), []
        for name, group in groups.items():
            if self.division != "by_name" and is_near_miss(name, chosen):
                raise self.error(
                    group[0].file,
                    group[0].number,
                    f"the split {written[name]!r} seems to mean {written[chosen]!r}, as on other "
                    f"{self.row_name}s: spell them alike, or give it a clearly different name",
                )
            if name not in (chosen, "train", "val"):
                notes.append(
                    f"{numbered(len(group), f'{self.row_name}[ is|s are]')} in split {written[name]!r}"
                )
        return groups[chosen], notes

    def _annotation(self, row: Row, id: int, reach: units.Reach) -> Annotation:
        entry, prefix = row.entry, self.id_prefix(row.file)

        def drawn(written: Any, value: MaskValue) -> tuple[Draw, Path | None]:
            if not isinstance(written, str | Path):
                return functools.partial(_read_segmentation, written, bool(entry.get("bbox")), reach), None
            file = _resolved(row.file, written)
            return functools.partial(_read_mask, file, value, self.cuts_soft_edges), file

        mask, mask_file = (None, None) if entry["no_target"] else drawn(entry["mask"], entry["mask_value"])
        ignore, ignore_file = drawn(entry["ignore"], None) if entry["ignore"] else (None, None)
        return Annotation(
            _resolved(row.file, entry["image"]),
            f"{row.file.name}, {self.row_name} {row.number}",
            [(f"{prefix}{id}_{index}", text) for index, text in enumerate(entry["text"])],
            mask or [],
            mask_file,
            ignore=ignore,
            ignore_file=ignore_file,
            columns=_extra_columns(entry),
        )


def has_our_columns(names: Iterable[str]) -> bool:
    return {"image", "text", "mask"} <= set(map(plain_name, names))


def from_cells(entry: Entry) -> Entry:
    """For files whose lists and numbers may be text: as JSON, or as pandas writes them."""
    entry = dict(entry)
    for key in ("text", "mask", "mask_value", "ignore"):
        cell = entry.get(key)
        if not isinstance(cell, str) or not (key == "mask_value" or cell.lstrip().startswith(("[", "{"))):
            continue
        # NumPy prints a list of phrases without commas, and Python would read them as one.
        if key == "text" and any(gap in " ".join(cell.split()) for gap in ("' '", '" "', "' \"", "\" '")):
            raise InputError('the phrases in "text" have no commas between them: write ["one", "another"]')
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(cell.strip())
                is_phrases = isinstance(value, list) and all(isinstance(text, str) for text in value)
                entry[key] = value if key != "text" or is_phrases else cell
                break
    return entry


def _resolved(table: Path, written: str | Path) -> Path:
    if isinstance(written, Path):
        return written
    path = table.parent / written.replace("\\", "/")
    tidy = Path(os.path.normpath(path))
    # Out of a linked folder, ".." leads to the parent of its target.
    if path != tidy and os.path.exists(path) and os.path.realpath(path) != os.path.realpath(tidy):  # noqa: PTH110 - Path.exists fails on a long name
        return path
    return tidy


def _checked(entry: Entry) -> Entry:
    flag = str(entry.get("no_target")).strip().lower()
    if flag not in _YES + _NO:
        raise InputError('"no_target" must be true or false')
    no_target = flag in _YES
    if no_target and entry.get("mask") and isinstance(entry["mask"], str | Path | list | dict):
        raise InputError('"no_target" is true, and there is a "mask": leave one out')
    entry = entry | {"mask": []} if no_target else entry
    for key in ("image", "text", "mask"):
        if entry.get(key) is None:
            unless = ', unless "no_target" is true' if key == "mask" else ""
            raise InputError(f'no "{key}": each object needs "image", "text" and "mask"{unless}')
    for key in ("image", "split"):
        if not isinstance(entry.get(key), str | Path | None):
            raise InputError(f'"{key}" must be a string')
    if not isinstance(entry["mask"], str | Path | list | dict):
        raise InputError('"mask" must be a file, polygons or an RLE')
    texts = [entry["text"]] if isinstance(entry["text"], str) else entry["text"]
    if (
        not isinstance(texts, list)
        or not texts
        or not all(isinstance(t, str) and clean_text(t) for t in texts)
    ):
        raise InputError('"text" must be a phrase or a list of phrases, none of them blank')
    # Some exports have a flag of that name, which is no region.
    ignore = entry.get("ignore")
    is_region = isinstance(ignore, str | Path | list | dict) and str(ignore).lower() not in _YES + _NO
    return entry | {
        "text": texts,
        "mask_value": _mask_value(entry.get("mask_value")),
        "split": (entry.get("split") or "").strip(),
        "no_target": no_target,
        "ignore": ignore if is_region else None,
    }


def _mask_value(value: Any) -> MaskValue:
    # pandas writes a column of whole numbers as floats if it has gaps.
    if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
        value = int(value) if value.is_integer() else None
    is_colour = (
        isinstance(value, list) and [type(part) is int and 0 <= part < 256 for part in value] == [True] * 3
    )
    if not (value is None or type(value) is int or is_colour):
        raise InputError('"mask_value" must be a whole number or [red, green, blue]')
    return value


def _extra_columns(entry: Entry) -> dict[str, str]:
    columns = {}
    for key, value in entry.items():
        if key and key not in COLUMNS and not isinstance(value, list | dict | bytes | None):
            text = json.dumps(value) if isinstance(value, bool) else str(value)
            columns["category" if plain_name(key) == "category" else key] = text[:_LONGEST_COLUMN]
    return columns | {"split": entry["split"]} if entry["split"] else columns


def _read_segmentation(segmentation: Any, has_box: bool, reach: units.Reach, size: Size) -> str:
    if not segmentation and has_box:
        raise InputError(
            'it has a box and an empty "mask". These are boxes, not masks: export the segmentations'
        )
    counts = masks.from_segmentation(segmentation, size)
    if isinstance(segmentation, list) and segmentation and not isinstance(segmentation[0], dict):
        units.check_pixels(segmentation, reach, size)
        if masks.is_empty(counts, size):
            raise InputError(
                "the segmentation encloses no pixel: a polygon is x, y, x, y, … in pixels, and not a box"
            )
    return counts


def _read_mask(path: Path, value: MaskValue, soft: bool, size: Size) -> str:
    return masks.encode(read_mask_file(path, size, value, soft=soft))
