"""The user's own dataset: one JSON object per line, with `image`, `text`, `mask` and optionally `split`."""

import collections
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refseg_fast.data import masks
from refseg_fast.data.formats.source import Annotation, Source
from refseg_fast.errors import InputError
from refseg_fast.text.parsers import clean_text

MAX_LINE = 16_000_000


class JsonLinesSource(Source):
    upright = True

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        return [path.name] if path.is_file() else []

    @functools.cached_property
    def _labelled(self) -> list[tuple[Annotation, str | None]]:
        return list(self._lines())

    def has_splits(self) -> bool:
        return any(label for _, label in self._labelled)

    def read(self, split: str) -> tuple[list[Annotation], list[str]]:
        labelled = self._labelled
        if not labelled:
            raise InputError(f"{self.path} is empty: write one JSON object per line")
        unlabelled = [annotation for annotation, label in labelled if label is None]
        if not self.has_splits():
            return unlabelled, []
        if unlabelled:
            raise InputError(
                f'{unlabelled[0].origin}: no "split", though other lines have one: give it on all or none'
            )
        counts = collections.Counter(str(label) for _, label in labelled)
        split = self.split_named(split, counts)
        others = [
            f"{count} lines are in split {name!r}"
            for name, count in counts.items()
            if name not in (split, "train", "val")
        ]
        return [annotation for annotation, label in labelled if label == split], others

    def _lines(self) -> Iterator[tuple[Annotation, str | None]]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    try:
                        if line.strip():
                            yield self._annotation(line, number)
                    except InputError as error:
                        raise InputError(f"{self.path}, line {number}: {error}") from None
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text: save it as UTF-8") from None

    def _annotation(self, line: str, number: int) -> tuple[Annotation, str | None]:
        entry = _checked(line)
        texts = [entry["text"]] if isinstance(entry["text"], str) else entry["text"]
        if (
            not isinstance(texts, list)
            or not texts
            or not all(isinstance(t, str) and clean_text(t) for t in texts)
        ):
            raise InputError('"text" must be a phrase or a list of phrases, none of them blank')
        mask_file = self._resolved(entry["mask"]) if isinstance(entry["mask"], str) else None
        if mask_file:
            mask = functools.partial(_read_mask, mask_file, entry.get("mask_value"))
        else:
            mask = functools.partial(_read_segmentation, entry["mask"])
        sentences = [(f"{number}_{index}", text) for index, text in enumerate(texts)]
        annotation = Annotation(
            self._resolved(entry["image"]), f"{self.path.name}, line {number}", sentences, mask, mask_file
        )
        return annotation, (entry.get("split") or "").strip() or None

    def _resolved(self, written: str) -> Path:
        # One image must have one path, or it could land on both sides of the split.
        return Path(os.path.normpath(self.path.parent / written.replace("\\", "/")))


def _checked(line: str) -> dict[str, Any]:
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
    for key in ("image", "text", "mask"):
        if entry.get(key) is None:
            raise InputError(f'no "{key}": every line needs "image", "text" and "mask"')
    for key in ("image", "split"):
        if not isinstance(entry.get(key), str | None):
            raise InputError(f'"{key}" must be a string')
    value = entry.get("mask_value")
    is_colour = isinstance(value, list) and [type(part) for part in value] == [int] * 3
    if not (value is None or type(value) is int or is_colour):
        raise InputError('"mask_value" must be a whole number or [red, green, blue]')
    return entry


def _read_segmentation(segmentation: Any, size: tuple[int, int]) -> str:
    counts = masks.from_segmentation(segmentation, size)
    if segmentation and masks.is_empty(counts, size):
        raise InputError(
            "the segmentation encloses no pixel: a polygon is x, y, x, y, … in pixels, and not a box"
        )
    return counts


def _read_mask(path: Path, value: int | list[int] | None, size: tuple[int, int]) -> str:
    return masks.encode(masks.read_mask_file(path, size, value))
