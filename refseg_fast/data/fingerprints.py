"""What tells data apart by its content, wherever it lies and whatever its files are called."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from refseg_fast.data.image_files import Size, read_image, read_preview
from refseg_fast.errors import InputError
from refseg_fast.text.parsers import clean_text

_TRUTH = ("ignore", "no_target")


class Photo(NamedTuple):
    size: Size
    file_key: int
    """Changes with any byte."""
    pixel_key: int
    """The same for copies that differ in their tags, or in their lossless format."""
    upright: bool
    """Whether it is turned as its EXIF tag says."""


def content_key(content: str | bytes) -> int:
    content = content.encode() if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def digest(parts: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(json.dumps(part).encode() + b"\n")
    return hashed.hexdigest()[:32]


def fingerprint(records: Iterable[dict[str, Any]]) -> str:
    """Of the images, masks and phrases in their order, which decides a run's batches."""
    return digest(
        [record["key"], record["masks"], [(clean_text(e[1]), e[2]) for e in record["expressions"]]]
        + [
            [n, o.get("ignore"), o.get("no_target")]
            for n, o in enumerate(record["objects"])
            if o.keys() & _TRUTH
        ]
        for record in records
    )


def file_state(path: str | Path) -> str:
    """Changes when the file may have. Copying tools restore the time of writing, but not that of change."""
    try:
        state = os.stat(path)  # noqa: PTH116 - three times as fast, over 100,000 files
    except (OSError, ValueError):
        return "missing"
    return f"{state.st_size} {state.st_mtime_ns} {state.st_ctime_ns}"


def identify(path: Path, upright: bool, in_full: bool = False) -> Photo | InputError:
    """Or what is wrong with the file. Only `in_full` has a JPEG the pixel key of its lossless copy."""
    try:
        return _identify(path, upright, in_full, file_state(path))
    except InputError as error:
        return error


# Each side of a division needs every photo of the dataset.
@functools.lru_cache(1 << 17)
def _identify(path: Path, upright: bool, in_full: bool, state: str) -> Photo:
    pixels, size = read_preview(path, upright=upright)
    if in_full and pixels.shape[:2] != size:
        pixels = read_image(path, upright=upright)
    pixel_key = content_key(str(size).encode() + pixels.tobytes())
    return Photo(size, content_key(path.read_bytes()), pixel_key, upright)
