"""Prepared splits, each one SQLite file in the user's cache folder. Scenes are read from it on demand."""

import collections
import contextlib
import hashlib
import importlib.metadata
import json
import os
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from refseg_fast.data import masks
from refseg_fast.data.formats.source import Source
from refseg_fast.data.images import read_image
from refseg_fast.data.preparation import Record, prepare
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.errors import InputError
from refseg_fast.files import replacing
from refseg_fast.text.parsers import Sentence, clean_text

# Raise it whenever the same files would be prepared differently.
CACHE_VERSION = 1
_SUMMARY_ROW = -1


class StoredScene(Scene):
    def __init__(self, record: Record, upright: bool) -> None:
        self.name, self._record, self._upright = record["path"], record, upright
        self.expressions = [
            Expression(id, text, Sentence(clean_text(text), words, parents), object)
            for id, text, object, words, parents in record["expressions"]
        ]

    def image(self) -> np.ndarray:
        return read_image(self.name, upright=self._upright)

    def mask(self, object: int) -> np.ndarray:
        return masks.decode(self._record["masks"][object], self._record["size"])


@dataclass(kw_only=True)
class StoredSplit(Split):
    file: Path
    upright: bool

    def scene(self, index: int) -> StoredScene:
        try:
            return StoredScene(_read_row(self.file, index), self.upright)
        except sqlite3.Error as error:
            raise InputError(
                f"the prepared data in {self.file} was removed or damaged: start again"
            ) from error


def cached_split(source: Source, split: str, parser: str, *, skip_broken: bool = False) -> StoredSplit:
    """Prepares the split, unless that was done and none of its files has changed since."""
    inputs = [str(path) for path in source.inputs(split)]
    key = [CACHE_VERSION, _file_states(inputs), split, parser, _parser_version(parser), skip_broken]
    folder = Path(os.environ.get("REFSEG_FAST_CACHE") or platformdirs.user_cache_dir("refseg_fast"))
    file = folder / f"{hashlib.sha256(json.dumps([inputs, key]).encode()).hexdigest()[:24]}.sqlite"
    summary = None
    with contextlib.suppress(sqlite3.Error):
        summary = _read_row(file, _SUMMARY_ROW)
    if summary is None or summary["file_states"] != _file_states(summary["files"]):
        records, notes, files = prepare(source, split, parser, skip_broken=skip_broken)
        summary = _summary(records, notes, [str(path) for path in files])
        _write(file, [summary, *records])
    return StoredSplit(
        name=split,
        dataset=source.dataset,
        partition=source.partition,
        file=file,
        upright=source.upright,
        words=summary["words"],
        notes=summary["notes"],
        **{name: np.array(values, np.int64) for name, values in summary["arrays"].items()},
    )


def _parser_version(parser: str) -> str | None:
    try:
        return importlib.metadata.version(parser)
    except importlib.metadata.PackageNotFoundError:
        return None


def _file_states(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            state = os.stat(path)  # noqa: PTH116 - three times as fast, over 100,000 files
            digest.update(f"{state.st_size} {state.st_mtime_ns},".encode())
        except (OSError, ValueError):
            digest.update(b"missing,")
    return digest.hexdigest()


def _summary(records: list[Record], notes: list[str], files: list[str]) -> dict[str, Any]:
    objects: list[int] = []
    words: collections.Counter[str] = collections.Counter()
    word_counts, first_object = [], 0
    for record in records:
        for _, _, object, sentence_words, _ in record["expressions"]:
            objects.append(first_object + object)
            words.update(sentence_words)
            word_counts.append(len(sentence_words))
        first_object += len(record["masks"])
    arrays = {
        "expression_counts": [len(record["expressions"]) for record in records],
        "expression_objects": objects,
        "word_counts": word_counts,
        "image_keys": [record["key"] for record in records],
    }
    vocabulary = [word for word, _ in words.most_common()]
    return {
        "arrays": arrays,
        "words": vocabulary,
        "notes": notes,
        "files": files,
        "file_states": _file_states(files),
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
        raise InputError(
            f"cannot write to {file.parent} ({error}): set REFSEG_FAST_CACHE to another folder"
        ) from error


def _read_row(file: Path, row: int) -> Any:
    # A connection per read is quick, and safe across forks. "immutable" needs no locks, which NFS may lack.
    with contextlib.closing(
        sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1&mode=ro", uri=True)
    ) as database:
        return json.loads(database.execute("SELECT json FROM rows WHERE id = ?", (int(row),)).fetchone()[0])
