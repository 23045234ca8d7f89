"""Prepared splits in the user's cache folder. Scenes are read from it on demand.

Each version of a split is an SQLite file that is named by its content, so a live run keeps its own.
"""

import collections
import contextlib
import importlib.metadata
import json
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refseg_fast.data import masks
from refseg_fast.data.cache_folder import cache_folder, cannot_write
from refseg_fast.data.fingerprints import digest, file_state, fingerprint
from refseg_fast.data.formats.source import Source
from refseg_fast.data.image_files import read_image
from refseg_fast.data.preparation import Prepared, Record, prepare
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.errors import InputError
from refseg_fast.files import replacing
from refseg_fast.text.mirroring import can_be_mirrored, mirrored_word
from refseg_fast.text.parsers import Sentence, clean_text

# Raise it whenever the same files would be prepared differently.
CACHE_VERSION = 6
_SUMMARY_ROW = -1


class StoredScene(Scene):
    def __init__(self, record: Record) -> None:
        self.name, self._record = record["path"], record
        self.expressions = [
            _expression(
                id, text, Sentence(clean_text(text), words, parents), object, record["objects"][object]
            )
            for id, text, object, words, parents in record["expressions"]
        ]

    def image(self) -> np.ndarray:
        image = read_image(self.name, upright=self._record["upright"])
        if list(image.shape[:2]) != self._record["size"]:
            raise InputError(
                f"{self.name} has changed size since it was checked: restore it, or run the command again"
            )
        return image

    def mask(self, object: int) -> np.ndarray:
        return masks.decode(self._record["masks"][object], self._record["size"])

    def ignore(self, object: int) -> np.ndarray | None:
        counts = self._record["objects"][object].get("ignore")
        return None if counts is None else masks.decode(counts, self._record["size"])


def _expression(id: str, text: str, sentence: Sentence, object: int, details: dict[str, Any]) -> Expression:
    kind = details.get("made")
    return Expression(
        id, text, sentence, object, kind, "no_target" in details, bool(kind), details.get("columns", {})
    )


@dataclass(kw_only=True)
class StoredSplit(Split):
    file: Path

    def scene(self, index: int) -> StoredScene:
        try:
            return StoredScene(_read_row(self.file, index))
        except sqlite3.Error as error:
            raise InputError(
                f"the prepared data in {self.file} was removed or damaged: run the command again"
            ) from error


def cached_split(
    source: Source, split: str | None, parser: str, *, skip_broken: bool = False, made: bool = False
) -> StoredSplit:
    """Prepares the split, unless that was done and none of its files has changed since."""
    made = made and source.photos_to_be_a_category is not None
    inputs = [str(path) for path in source.inputs(split)]
    key = [CACHE_VERSION, str(source.path), inputs, split, parser, _parser_version(parser), skip_broken, made]
    folder = cache_folder() / digest([*key, source.division == "by_name"])
    found = _newest_if_fresh([*folder.glob(f"{source.division}-*"), *folder.glob("given-*")])
    if found:
        file, summary = found
    else:
        prepared = prepare(source, split, parser, skip_broken=skip_broken, made=made)
        summary = _summary(prepared) | {"division": None if source.has_splits() else source.division}
        file = folder / f"{summary['division'] or 'given'}-{digest(prepared.records)}.sqlite"
        _write(file, [summary, *prepared.records])
    arrays: dict[str, Any] = {name: np.array(values, np.int64) for name, values in summary["arrays"].items()}
    return StoredSplit(
        name=split or "all",
        dataset=source.dataset,
        partition=source.partition,
        file=file,
        **{
            name: summary[name]
            for name in (
                "division",
                "fingerprint",
                "words",
                "mirrored_words",
                "notes",
                "ignores_pixels",
                "has_absent_phrases",
            )
        },
        **arrays,
    )


def _parser_version(parser: str) -> str | None:
    try:
        return importlib.metadata.version(parser)
    except importlib.metadata.PackageNotFoundError:
        return None


def _newest_if_fresh(versions: list[Path]) -> tuple[Path, dict[str, Any]] | None:
    with contextlib.suppress(sqlite3.Error, OSError, ValueError):
        file = max(versions, key=lambda version: version.stat().st_mtime_ns)
        summary = _read_row(file, _SUMMARY_ROW)
        if summary["file_states"] == digest([[file_state(path) for path in summary["files"]]]):
            return file, summary
    return None


def _summary(prepared: Prepared) -> dict[str, Any]:
    records = prepared.records
    mirrorable: dict[str, None] = {}
    objects: list[int] = []
    words: collections.Counter[str] = collections.Counter()
    word_counts, first_object = [], 0
    for record in records:
        for _, _, object, sentence_words, _ in record["expressions"]:
            objects.append(first_object + object)
            words.update(sentence_words)
            word_counts.append(len(sentence_words))
        first_object += len(record["masks"])
        sentences = [expression[3] for expression in record["expressions"]]
        if can_be_mirrored(sentences):
            mirrorable |= dict.fromkeys(word for sentence in sentences for word in sentence)
    arrays = {
        "expression_counts": [len(record["expressions"]) for record in records],
        "expression_objects": objects,
        "word_counts": word_counts,
        "image_keys": [record["key"] for record in records],
        "pixel_keys": [record["pixel_key"] for record in records],
    }
    return {
        "arrays": arrays,
        "fingerprint": fingerprint(records),
        "words": [word for word, _ in words.most_common()],
        "mirrored_words": [word for word in map(mirrored_word, mirrorable) if word not in words],
        "notes": prepared.notes,
        "ignores_pixels": any("ignore" in details for record in records for details in record["objects"]),
        "has_absent_phrases": any("no_target" in details for r in records for details in r["objects"]),
        "files": list(prepared.file_states),
        "file_states": digest([list(prepared.file_states.values())]),
    }


def _write(file: Path, rows: list[dict[str, Any]]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial, contextlib.closing(sqlite3.connect(partial)) as database, database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, json TEXT)")
            database.executemany(
                "INSERT INTO rows VALUES (?, ?)", enumerate(map(json.dumps, rows), _SUMMARY_ROW)
            )
    except (OSError, sqlite3.Error) as error:
        raise cannot_write(file.parent, error) from error


def _read_row(file: Path, row: int) -> Any:
    # A connection per read is quick, and safe across forks. "immutable" needs no locks, which NFS may lack.
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?immutable=1&mode=ro", uri=True)) as database:
        return json.loads(database.execute("SELECT json FROM rows WHERE id = ?", (int(row),)).fetchone()[0])
