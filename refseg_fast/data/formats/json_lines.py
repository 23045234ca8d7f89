"""The user's own dataset: one JSON object per line, with `image`, `text`, `mask` and optionally `split`."""

import collections
import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refseg_fast.data import masks, units
from refseg_fast.data.formats.source import Annotation, Source
from refseg_fast.data.formats.spellings import is_near_miss, plain_name, with_our_columns
from refseg_fast.data.image_files import Size
from refseg_fast.data.mask_files import MaskValue, read_mask_file
from refseg_fast.errors import InputError
from refseg_fast.text.parsers import clean_text

MAX_LINE = 16_000_000

Entry = dict[str, Any]


class JsonLinesSource(Source):
    upright = True

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        return [path.name] if path.is_file() else []

    def has_splits(self) -> bool:
        return any(entry["split"] for entry in self._entries.values())

    def read(self, split: str | None) -> tuple[list[Annotation], list[str]]:
        if not self._entries:
            raise InputError(f"{self.path} is empty: write one JSON object per line")
        numbers, notes = self._lines_in(split) if split and self.has_splits() else (list(self._entries), [])
        masks_in_file = (entry["mask"] for entry in self._entries.values())
        reach = units.reach_of(mask for mask in masks_in_file if isinstance(mask, list))
        return [self._annotation(number, reach) for number in numbers], notes

    def _lines_in(self, split: str) -> tuple[list[int], list[str]]:
        spelling = str if self.division == "by_name" else functools.cache(plain_name)
        lines = collections.defaultdict(list)
        for number, entry in self._entries.items():
            if not entry["split"]:
                raise self._error(number, 'no "split", though other lines have one: give it on all or none')
            lines[spelling(entry["split"])].append(number)
        written = {name: self._entries[numbers[0]]["split"] for name, numbers in lines.items()}
        chosen, notes = spelling(self.split_named(split, written.values())), []
        for name, numbers in lines.items():
            if self.division != "by_name" and is_near_miss(name, chosen):
                raise self._error(
                    numbers[0],
                    f"the split {written[name]!r} seems to mean {written[chosen]!r}, as on other lines: "
                    "spell them alike, or give it a clearly different name",
                )
            if name not in (chosen, "train", "val"):
                notes.append(f"{len(numbers)} lines are in split {written[name]!r}")
        return lines[chosen], notes

    @functools.cached_property
    def _entries(self) -> dict[int, Entry]:
        """By their line's number."""
        entries = {}
        for number, line in enumerate(self._lines(), 1):
            try:
                if line.strip():
                    entry = _parsed(line)
                    entries[number] = _checked(
                        entry if self.division == "by_name" else with_our_columns(entry)
                    )
            except InputError as error:
                raise self._error(number, str(error)) from None
        return entries

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield from iter(lambda: file.readline(MAX_LINE + 1), "")
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text: save it as UTF-8") from None

    def _error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {problem}")

    def _annotation(self, number: int, reach: units.Reach) -> Annotation:
        entry = self._entries[number]
        mask_file = self._resolved(entry["mask"]) if isinstance(entry["mask"], str) else None
        if mask_file:
            mask = functools.partial(_read_mask, mask_file, entry["mask_value"], self.cuts_soft_edges)
        else:
            mask = functools.partial(_read_segmentation, entry, reach)
        sentences = [(f"{number}_{index}", text) for index, text in enumerate(entry["text"])]
        origin = f"{self.path.name}, line {number}"
        return Annotation(self._resolved(entry["image"]), origin, sentences, mask, mask_file)

    def _resolved(self, written: str) -> Path:
        path = self.path.parent / written.replace("\\", "/")
        tidy = Path(os.path.normpath(path))
        # Out of a linked folder, ".." leads to the parent of its target.
        if path != tidy and os.path.exists(path) and os.path.realpath(path) != os.path.realpath(tidy):  # noqa: PTH110 - Path.exists fails on a long name
            return path
        return tidy


def _parsed(line: str) -> Entry:
    if len(line) > MAX_LINE:
        raise InputError(
            f"more than {MAX_LINE:,} characters: put the mask in a file, and one object on a line"
        )
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"not JSON ({getattr(error, 'msg', 'too large')}): write one whole object per line"
        ) from None
    if not isinstance(entry, dict):
        raise InputError('expected one object per line, as in {"image": …, "text": …, "mask": …}')
    return entry


def _checked(entry: Entry) -> Entry:
    for key in ("image", "text", "mask"):
        if entry.get(key) is None:
            raise InputError(f'no "{key}": every line needs "image", "text" and "mask"')
    for key in ("image", "split"):
        if not isinstance(entry.get(key), str | None):
            raise InputError(f'"{key}" must be a string')
    value = entry.get("mask_value")
    # pandas writes a column of whole numbers as floats if it has gaps.
    if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
        value = int(value) if value.is_integer() else None
    is_colour = (
        isinstance(value, list) and [type(part) is int and 0 <= part < 256 for part in value] == [True] * 3
    )
    if not (value is None or type(value) is int or is_colour):
        raise InputError('"mask_value" must be a whole number or [red, green, blue]')
    if not isinstance(entry["mask"], str | list | dict):
        raise InputError('"mask" must be a file, polygons or an RLE')
    texts = [entry["text"]] if isinstance(entry["text"], str) else entry["text"]
    if (
        not isinstance(texts, list)
        or not texts
        or not all(isinstance(t, str) and clean_text(t) for t in texts)
    ):
        raise InputError('"text" must be a phrase or a list of phrases, none of them blank')
    return entry | {"text": texts, "mask_value": value, "split": (entry.get("split") or "").strip()}


def _read_segmentation(entry: Entry, reach: units.Reach, size: Size) -> str:
    segmentation = entry["mask"]
    if not segmentation and entry.get("bbox"):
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
