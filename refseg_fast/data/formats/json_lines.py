"""A table as JSON Lines: one object per line."""

import json
from collections.abc import Iterator
from pathlib import Path

from refseg_fast.data.formats.spellings import plain_name
from refseg_fast.data.formats.table import MAX_LINE, Entry, TableSource, has_our_columns
from refseg_fast.errors import InputError


class JsonLinesSource(TableSource):
    suffixes = (".jsonl", ".ndjson")

    @classmethod
    def reads(cls, file: Path) -> bool:
        # The results that `evaluate` writes have no mask, and nor has a phrase without a target.
        keys = set(map(plain_name, first_keys(file) or ()))
        return has_our_columns(keys) or ({"image", "text", "notarget"} <= keys and "iou" not in keys)

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        if not path.is_file():
            return super().datasets_at(path)
        # Of a file that is nearly right, the line's own error says most.
        if (keys := first_keys(path)) is None:
            return [path.name] if path.suffix.lower() in cls.suffixes else []
        return [path.name] if len({"image", "text", "mask"} & set(map(plain_name, keys))) >= 2 else []

    def entries(self, file: Path) -> Iterator[tuple[int, Entry]]:
        for number, line in enumerate(_lines(file), 1):
            try:
                if line.strip():
                    yield number, _parsed(line)
            except InputError as error:
                raise self.error(file, number, error) from None

    def normalised(self, entry: Entry) -> Entry:
        if self.division != "by_name":
            return super().normalised(entry)
        # 0.1.0 knew neither these columns nor other spellings, and its runs keep their samples.
        return entry | {"ignore": None} | ({} if entry.get("mask") is None else {"no_target": None})


def first_keys(file: Path) -> list[str] | None:
    """Those of the first line, if that is a whole object."""
    try:
        return list(_parsed(next(line for line in _lines(file) if line.strip())))
    except (InputError, StopIteration):
        return None


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            yield from iter(lambda: opened.readline(MAX_LINE + 1), "")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise InputError(
            f"{file} cannot be read ({error.strerror}): check its path and permissions"
        ) from None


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
