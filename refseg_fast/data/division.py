"""Which images of a dataset without splits are held out for validation."""

import os
from collections.abc import Mapping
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


def held_out(dataset: Path, photos: Mapping[Path, Photo | InputError], division: Division) -> set[Path]:
    """Ranked by name, so that the order of the lines and the place of the folder change nothing."""
    ranked = sorted(photos, key=lambda path: content_key(os.fsencode(os.path.relpath(path, dataset.parent))))
    copies: dict[int | Path, list[Path]] = {}
    for path in ranked:
        photo = photos[path]
        key = photo.pixel_key if division == "by_content" and isinstance(photo, Photo) else path
        copies.setdefault(key, []).append(path)
    if len(copies) < 2:
        raise InputError(f"{dataset} has one image, and validation needs a different one: add more")
    chosen = list(copies.values())[: max(1, round(HELD_OUT * len(copies)))]
    return {path for paths in chosen for path in paths}
