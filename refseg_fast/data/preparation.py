"""Turns a split's annotations into records: every file checked, masks as RLE, and text parsed."""

import collections
import os
import random
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from refseg_fast.data import made_phrases, masks
from refseg_fast.data.division import held_out
from refseg_fast.data.fingerprints import Photo, file_state, identify
from refseg_fast.data.formats.source import Annotation, Source, counted
from refseg_fast.data.image_files import Size
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered, progress
from refseg_fast.text.parsers import clean_text, parse

Record = dict[str, Any]
PROBLEMS_SHOWN = 5


class Prepared(NamedTuple):
    records: list[Record]
    """One per image."""
    notes: list[str]
    file_states: dict[str, str]
    """Of every file that the records depend on, from before it was read."""


class _Checked(NamedTuple):
    """One image."""

    record: Record | None
    problems: list[str]
    vanished: int = 0
    """Names whose objects are all too small to cover a pixel."""
    labelled: made_phrases.Labelled | None = None


def prepare(source: Source, asked: str | None, parser: str, *, skip_broken: bool, made: bool) -> Prepared:
    parse(parser, [])  # A missing parser shows before the wait.
    split = asked or "all"
    states = {str(path): file_state(path) for path in source.inputs(asked)}
    reading, notes = source.read(asked)
    problems = [str(error) for error in reading if isinstance(error, InputError)]
    annotations = [annotation for annotation in reading if isinstance(annotation, Annotation)]
    by_image, left_out = _with_sentences(annotations)
    files = dict.fromkeys(path for a in annotations for path in (a.image, a.mask_file, a.ignore_file) if path)
    states |= {str(path): file_state(path) for path in files}

    is_mixed = len({path.suffix.lower() for path in by_image}) > 1
    photos = _each(
        lambda path: _photo(by_image[path][0], source.upright, is_mixed), by_image, f"Checking {split} images"
    )
    if photos and not source.has_splits() and source.division != "whole":
        side = source.split_named(split, ("train", "val"))
        notes = [f"in the whole dataset, {note}" for note in notes]
        validation = held_out(source.path, photos, source.division, source.photo_name)
        by_image = {
            path: group for path, group in by_image.items() if (path in validation) == (side == "val")
        }
    results = _each(
        lambda path: _check(by_image[path], photos[path], made), by_image, f"Checking {split} masks"
    ).values()
    records = [result.record for result in results if result.record]
    vanished = sum(result.vanished for result in results)
    if problems := problems + [problem for result in results for problem in result.problems]:
        named = "; ".join(problems[:PROBLEMS_SHOWN]) + ("; …" if len(problems) > PROBLEMS_SHOWN else "")
        if not skip_broken or not records:
            remedy = "Mend them, or leave them out by --skip_broken" if records else "Mend them"
            raise InputError(f"{len(problems):,} missing or broken in {split}. {remedy}: {named}")
        kept = sum(len(record["expressions"]) for record in records)
        lost = sum(len(a.sentences) for group in by_image.values() for a in group) - kept - vanished
        left_out.append(
            f"{numbered(lost, 'expression[|s]')} left out for {len(problems):,} missing or broken ({named})"
        )
    left_out += counted({"[name|names] left out, as [its|their] objects cover no pixel": vanished})
    if not records:
        why = f" ({'; '.join(notes + left_out)})" if notes + left_out else ""
        raise InputError(f"{source.dataset} {split} has no expression{why}: give its objects some")
    notes += _mask_notes(records, f"{source.dataset} {split}")
    if made and source.photos_to_be_a_category:
        notes += _add_made_phrases(results, source.photos_to_be_a_category)
    _add_sentences(records, parser, split)
    return Prepared(records, notes + _contradictions(records) + left_out, states)


def _each[Result](work: Callable[[Path], Result], paths: Collection[Path], title: str) -> dict[Path, Result]:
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
        dropped["blank expression[|s] left out"] += len(annotation.sentences) - len(sentences)
        if sentences:
            by_image[annotation.image].append(annotation._replace(sentences=sentences))
        else:
            dropped["object[|s] with no expression left out"] += 1
    return by_image, counted(dropped)


def _photo(annotation: Annotation, upright: bool, in_full: bool) -> Photo | InputError:
    photo, frame = identify(annotation.image, upright, in_full), annotation.frame
    # Some tools show a photo as it is stored. The size that they wrote down tells.
    if upright and frame and isinstance(photo, Photo) and not masks.fits(photo.size, frame):
        stored = identify(annotation.image, False, in_full)
        return stored if isinstance(stored, Photo) and masks.fits(stored.size, frame) else photo
    return photo


def _check(annotations: list[Annotation], photo: Photo | InputError, made: bool) -> _Checked:
    path, labels = annotations[0].image, annotations[0].photo_labels
    if isinstance(photo, InputError):
        return _Checked(None, [f"{annotations[0].origin}: {photo}"])
    record: Record = {"path": str(path), "key": photo.file_key, "pixel_key": photo.pixel_key}
    record |= {"size": photo.size, "upright": photo.upright, "scaled": 0}
    record |= {"masks": [], "objects": [], "origins": [], "expressions": []}
    problems, vanished = [], 0
    # A photo that is listed twice may have other objects under its other entry.
    is_labelled = made and labels is not None and all(a.photo_labels is labels for a in annotations)
    labelled = made_phrases.Labelled(photo.pixel_key, {}, labels or frozenset(), []) if is_labelled else None
    for annotation in annotations:
        try:
            targets, ignore = _drawn(annotation, photo.size)
        except InputError as error:
            problems.append(f"{annotation.origin}: {error}")
            continue
        mask = masks.union(targets, photo.size)
        if annotation.photo_labels is not None and masks.is_empty(mask, photo.size):
            vanished += 1
            continue
        details = {"ignore": ignore, "no_target": not targets, "columns": annotation.columns}
        _add_object(record, annotation.origin, annotation.sentences, mask, details)
        record["scaled"] += (annotation.frame or photo.size) != photo.size
        if labelled:
            name, columns = clean_text(annotation.sentences[0][1]), annotation.columns
            labelled.names[name] = columns
            if annotation.is_complete:
                rng = random.Random(f"{photo.pixel_key} {name}")
                labelled.candidates.extend(made_phrases.about_one_object(name, targets, photo.size, rng))
    if not record["masks"]:
        return _Checked(None, problems, vanished)
    return _Checked(record, problems, vanished, labelled)


def _drawn(annotation: Annotation, size: Size) -> tuple[list[str], str | None]:
    """Each target's mask, and what is ignored, at the size of the image's file."""
    frame = annotation.frame or size
    masks.check_proportions(annotation.image, size, frame)
    draws = [annotation.mask] if callable(annotation.mask) else annotation.mask
    targets = [masks.scaled(draw(frame), frame, size) for draw in draws]
    ignore = masks.scaled(annotation.ignore(frame), frame, size) if annotation.ignore else None
    return targets, None if ignore is None or masks.is_empty(ignore, size) else ignore


def _add_object(
    record: Record, origin: str, sentences: list[tuple[str, str]], mask: str, details: dict[str, Any]
) -> None:
    record["expressions"] += [[id, text, len(record["masks"])] for id, text in sentences]
    record["masks"].append(mask)
    record["objects"].append({key: value for key, value in details.items() if value})
    record["origins"].append(origin)


def _add_made_phrases(results: Iterable[_Checked], photos_to_be_a_category: int) -> list[str]:
    photos = [(result.record, result.labelled) for result in results if result.record and result.labelled]
    chosen = made_phrases.chosen([labelled for _, labelled in photos], photos_to_be_a_category)
    counts: collections.Counter[str] = collections.Counter()
    for (record, _), phrases in zip(photos, chosen, strict=True):
        for number, (made, columns) in enumerate(phrases):
            id = f"{record['expressions'][0][0]}_made{number}"
            mask = made.mask or masks.union([], record["size"])
            details = {"made": made.kind, "no_target": made.mask is None, "columns": columns}
            _add_object(record, "a made phrase", [(id, made.text)], mask, details)
            note = "[is a made phrase|are made phrases]" if made.mask else "ask[s|] for an absent category"
            counts[note] += 1
    return counted(counts)


def _mask_notes(records: list[Record], name: str) -> list[str]:
    empty = [
        masks.is_empty(mask, record["size"])
        for record in records
        for mask, details in zip(record["masks"], record["objects"], strict=True)
        if "no_target" not in details
    ]
    if empty and all(empty):
        raise InputError(
            f"every mask of {name} is empty, as in an export of boxes and not masks: export the segmentations"
        )
    no_targets = sum("no_target" in r["objects"][e[2]] for r in records for e in r["expressions"])
    scaled = sum(record["scaled"] for record in records)
    return counted(
        {
            "[has|have] no target": no_targets,
            "[mask is|masks are] empty": sum(empty),
            "[mask is|masks are] scaled to an image file of another size": scaled,
        }
    )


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
    phrases_have = numbered(len(found), "[phrase has|phrases have]")
    return [
        f'{phrases_have} different masks in the same image, such as "{text}" '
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
