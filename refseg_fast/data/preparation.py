"""Turns a split's annotations into records: every file checked, masks as RLE, and text parsed."""

import collections
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import ExifTags

from refseg_fast.data.formats.source import Annotation, Source
from refseg_fast.data.images import opened_image, read_image
from refseg_fast.data.masks import is_empty
from refseg_fast.data.records import image_key
from refseg_fast.errors import InputError
from refseg_fast.terminal import progress
from refseg_fast.text.parsers import clean_text, parse

Record = dict[str, Any]
PROBLEMS_SHOWN = 5


def prepare(
    source: Source, split: str, parser: str, *, skip_broken: bool
) -> tuple[list[Record], list[str], list[Path]]:
    """One record per image, notes for the user, and every file that the records depend on."""
    parse(parser, [])  # A missing parser shows before the wait.
    annotations, notes = source.read(split)
    by_image, left_out = _with_sentences(annotations)
    records, problems = [], []
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        progress(f"Checking {split}", len(by_image)) as advance,
    ):
        try:
            for record, found in pool.map(lambda group: _record(group, source.upright), by_image.values()):
                if record:
                    records.append(record)
                problems += found
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
    if problems:
        named = "\n  ".join(problems[:PROBLEMS_SHOWN]) + ("\n  …" if len(problems) > PROBLEMS_SHOWN else "")
        if not skip_broken:
            raise InputError(
                f"{len(problems):,} missing or broken in {split}. Mend them, "
                f"or leave them out by --skip_broken:\n  {named}"
            )
        kept = sum(len(record["expressions"]) for record in records)
        lost = sum(len(a.sentences) for group in by_image.values() for a in group) - kept
        left_out.append(f"{lost:,} expressions left out for {len(problems):,} missing or broken:\n  {named}")
    if not records:
        raise InputError(f"{source.dataset} {split} has no usable expression")
    if empty := sum(is_empty(mask, record["size"]) for record in records for mask in record["masks"]):
        notes.append(f"{empty:,} masks are empty")
    _add_sentences(records, parser, split)
    files = [*by_image, *(a.mask_file for group in by_image.values() for a in group if a.mask_file)]
    return records, notes + left_out, files


def _with_sentences(annotations: list[Annotation]) -> tuple[dict[Path, list[Annotation]], list[str]]:
    by_image = collections.defaultdict(list)
    dropped: collections.Counter[str] = collections.Counter()
    for annotation in annotations:
        sentences = [(id, text) for id, text in annotation.sentences if clean_text(text)]
        dropped["blank expressions"] += len(annotation.sentences) - len(sentences)
        if sentences:
            by_image[annotation.image].append(annotation._replace(sentences=sentences))
        else:
            dropped["objects with no expression"] += 1
    return by_image, [f"{count:,} {what} left out" for what, count in dropped.items() if count]


def _record(annotations: list[Annotation], upright: bool) -> tuple[Record | None, list[str]]:
    path = annotations[0].image
    try:
        size = _checked_size(path, upright)
    except InputError as error:
        return None, [f"{annotations[0].origin}: {error}"]
    masks: list[str] = []
    expressions, problems = [], []
    for annotation in annotations:
        try:
            masks.append(annotation.mask(size))
        except InputError as error:
            problems.append(f"{annotation.origin}: {error}")
        else:
            expressions += [[id, text, len(masks) - 1] for id, text in annotation.sentences]
    record = {"path": str(path), "key": image_key(path.read_bytes()), "size": size}
    return record | {"masks": masks, "expressions": expressions} if masks else None, problems


def _checked_size(path: Path, upright: bool) -> tuple[int, int]:
    with opened_image(path) as image:
        if upright and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return read_image(path).shape[:2]
        width, height = image.size
        # Decoding at the smallest scale finds a damaged JPEG in a fraction of the time.
        image.draft(None, (1, 1))
        image.load()
        return height, width


def _add_sentences(records: list[Record], parser: str, split: str) -> None:
    expressions = [expression for record in records for expression in record["expressions"]]
    cleaned = [clean_text(expression[1]) for expression in expressions]
    distinct = list(dict.fromkeys(cleaned))
    parsed = {}
    with progress(f"Parsing {split}", len(distinct)) as advance:
        for text, sentence in zip(distinct, parse(parser, distinct), strict=True):
            parsed[text] = sentence
            advance()
    for expression, text in zip(expressions, cleaned, strict=True):
        expression += [parsed[text].words, parsed[text].parents]
