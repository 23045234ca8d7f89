"""Which images of a dataset without splits are held out for validation."""

import os
import re
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Literal

from refseg_fast.data.fingerprints import Photo, content_key
from refseg_fast.errors import InputError

Division = Literal["whole", "by_content", "by_name"]
"""For a dataset without splits.

"whole" gives all of it, under any split's name. "by_content" holds a tenth of the photos out as `val`, each
with its copies. "by_name" is 0.1.0's rule, which its runs keep: it knows no copies, and no other spelling of
a split.
"""

HELD_OUT = 0.1
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.\w+")


def held_out(
    dataset: Path, photos: Mapping[Path, Photo | InputError], division: Division, name: Callable[[Path], str]
) -> set[Path]:
    """Ranked by name, so that the order of the lines and the place of the folder change nothing."""
    ranked = sorted(photos, key=lambda path: (content_key(os.fsencode(name(path))), path))
    copies: dict[Hashable, list[Path]] = {}
    for path, key in zip(
        ranked, _originals(ranked, photos) if division == "by_content" else ranked, strict=True
    ):
        copies.setdefault(key, []).append(path)
    if len(copies) < 2:
        raise InputError(f"{dataset} has one image, and validation needs a different one: add more")
    chosen = list(copies.values())[: max(1, round(HELD_OUT * len(copies)))]
    return {path for paths in chosen for path in paths}


def _originals(paths: list[Path], photos: Mapping[Path, Photo | InputError]) -> list[Hashable]:
    """The same key for copies of a photo, and for the augmented versions that Roboflow exports of one."""
    from scipy.cluster.hierarchy import DisjointSet

    copies = DisjointSet(paths)
    first: dict[Hashable, Path] = {}
    for path in paths:
        if isinstance(photo := photos[path], Photo):
            copies.merge(path, first.setdefault(photo.pixel_key, path))
        if version := _ROBOFLOW_COPY.fullmatch(path.name):
            copies.merge(path, first.setdefault(version[1], path))
    return [copies[path] for path in paths]
