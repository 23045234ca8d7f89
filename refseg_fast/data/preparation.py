"""Turns a split's annotations into records: every file checked, masks as RLE, and text parsed."""

import collections
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from refseg_fast.data import masks
from refseg_fast.data.division import held_out
from refseg_fast.data.fingerprints import Photo, file_state, identify
from refseg_fast.data.formats.source import Annotation, Source
from refseg_fast.errors import InputError
from refseg_fast.terminal import progress
from refseg_fast.text.parsers import clean_text, parse

Record = dict[str, Any]
PROBLEMS_SHOWN = 5
_Result = TypeVar("_Result")


class Prepared(NamedTuple):
    records: list[Record]
    """One per image."""
    notes: list[str]
    file_states: dict[str, str]
    """Of every file that the records depend on, from before it was read."""


def prepare(source: Source, asked: str | None, parser: str, *, skip_broken: bool) -> Prepared:
    parse(parser, [])  # A missing parser shows before the wait.
    split = asked or "all"
    states = {str(path): file_state(path) for path in source.inputs(asked)}
    annotations, notes = source.read(asked)
    by_image, left_out = _with_sentences(annotations)
    files = dict.fromkeys(path for a in annotations for path in (a.image, a.mask_file) if path)
    states |= {str(path): file_state(path) for path in files}

    is_mixed = len({path.suffix.lower() for path in by_image}) > 1
    photos = _each(
        lambda path: identify(path, source.upright, is_mixed), by_image, f"Checking {split} images"
    )
    if not source.has_splits() and source.division != "whole":
        side = source.split_named(split, ("train", "val"))
        validation = held_out(source.path, photos, source.division)
        by_image = {
            path: group for path, group in by_image.items() if (path in validation) == (side == "val")
        }
    results = _each(lambda path: _record(by_image[path], photos[path]), by_image, f"Checking {split} masks")
    records = [record for record, _ in results.values() if record]
    if problems := [problem for _, found in results.values() for problem in found]:
        named = "; ".join(problems[:PROBLEMS_SHOWN]) + ("; …" if len(problems) > PROBLEMS_SHOWN else "")
        if not skip_broken or not records:
            remedy = "Mend them, or leave them out by --skip_broken" if records else "Mend them"
            raise InputError(f"{len(problems):,} missing or broken in {split}. {remedy}: {named}")
        kept = sum(len(record["expressions"]) for record in records)
        lost = sum(len(a.sentences) for group in by_image.values() for a in group) - kept
        left_out.append(f"{lost:,} expressions left out for {len(problems):,} missing or broken ({named})")
    if not records:
        raise InputError(f"{source.dataset} {split} has no expression: give its objects some")
    notes += _mask_notes(records, f"{source.dataset} {split}")
    _add_sentences(records, parser, split)
    return Prepared(records, notes + _contradictions(records) + left_out, states)


def _each(work: Callable[[Path], _Result], paths: Collection[Path], title: str) -> dict[Path, _Result]:
    results = {}
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool, progress(title, len(paths)) as advance:
        try:
            for path, result in zip(paths, pool.map(work, paths), strict=True):
                results[path] = result
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
    return results


def _with_sentences(annotations: list[Annotation]) -> tuple[dict[Path, list[Annotation]], list[str]]:
    by_image = collections.defaultdict(list)
    dropped: collections.Counter[str] = collections.Counter()
    for annotation in annotations:
        try:
            sentences = [(id, text) for id, text in annotation.sentences if clean_text(text)]
        except InputError as error:
            raise InputError(f"{annotation.origin}: {error}") from None
        dropped["blank expressions"] += len(annotation.sentences) - len(sentences)
        if sentences:
            by_image[annotation.image].append(annotation._replace(sentences=sentences))
        else:
            dropped["objects with no expression"] += 1
    return by_image, [f"{count:,} {what} left out" for what, count in dropped.items() if count]


def _record(annotations: list[Annotation], photo: Photo | InputError) -> tuple[Record | None, list[str]]:
    path = annotations[0].image
    if isinstance(photo, InputError):
        return None, [f"{annotations[0].origin}: {photo}"]
    record: Record = {"path": str(path), "key": photo.file_key, "pixel_key": photo.pixel_key}
    record |= {"size": photo.size, "masks": [], "origins": [], "expressions": [], "scaled": 0}
    problems = []
    for annotation in annotations:
        frame = annotation.frame or photo.size
        try:
            masks.check_proportions(path, photo.size, frame)
            mask = masks.scaled(annotation.mask(frame), frame, photo.size)
        except InputError as error:
            problems.append(f"{annotation.origin}: {error}")
            continue
        record["expressions"] += [[id, text, len(record["masks"])] for id, text in annotation.sentences]
        record["masks"].append(mask)
        record["origins"].append(annotation.origin)
        record["scaled"] += frame != photo.size
    return record if record["masks"] else None, problems


def _mask_notes(records: list[Record], name: str) -> list[str]:
    empty = [masks.is_empty(mask, record["size"]) for record in records for mask in record["masks"]]
    if all(empty):
        raise InputError(
            f"every mask of {name} is empty, as in an export of boxes and not masks: export the segmentations"
        )
    counts = {
        "masks are empty": sum(empty),
        "masks are scaled to an image file of another size": sum(record["scaled"] for record in records),
    }
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def _contradictions(records: list[Record]) -> list[str]:
    origins: dict[tuple[int, str], dict[str, str]] = collections.defaultdict(dict)
    for record in records:
        for _, _, object, words, _ in record["expressions"]:
            meanings = origins[record["pixel_key"], " ".join(words)]
            meanings.setdefault(record["masks"][object], record["origins"][object])
    found = [(text, list(meanings.values())) for (_, text), meanings in origins.items() if len(meanings) > 1]
    if not found:
        return []
    text, (first, second, *_) = found[0]
    return [
        f'{len(found):,} phrases have different masks in the same image, such as "{text}" '
        f"({first} and {second}): merge such masks into one, or give each a phrase of its own"
    ]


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
