"""Finds the images that a COCO file names. It gives their names, and tools differ in where they put them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from refseg_fast.data.formats.folders import walk
from refseg_fast.errors import InputError

_SAMPLE = 50
_DEPTH = 5


def find_images(written: Iterable[str], usual: Sequence[Path], root: Path, hint: str) -> dict[str, Path]:
    """From each name to its file: in the first of the `usual` folders that has some, or else under `root`.

    If several folders there have the same names, the one with `hint` in its path is meant.
    """
    paths = {name: name.replace("\\", "/") for name in written}
    bare = {name: path.rpartition("/")[2] for name, path in paths.items()}
    # Some tools write the folders of the machine that they ran on.
    bare_will_do = bare != paths and len(set(bare.values())) == len(set(paths.values()))
    for relative in [paths, bare] if bare_will_do else [paths]:
        names = list(relative.values())
        sample = names[:: len(names) // _SAMPLE + 1]
        first = next((f for f in usual if _held(f, sample)), None) or _search(root, sample, hint)
        if first:
            folders = [first, *_with_the_rest(first, sample, root)]
            return {name: _in_one_of(folders, path) for name, path in relative.items()}
    if not paths:
        return {}
    raise InputError(f"{root} has no images such as {next(iter(paths))}: put them in {root / 'images'}")


def _held(folder: Path, names: list[str]) -> set[str]:
    return {name for name in names if os.path.isfile(folder / name)}  # noqa: PTH113 - Path's fails on a long name


def _search(root: Path, sample: list[str], hint: str) -> Path | None:
    found = {folder: held for folder, _ in walk(root, _DEPTH) if (held := _held(folder, sample))}
    hinted = [folder for folder in found if hint.lower() in str(folder.relative_to(root)).lower()]
    if not found:
        return None
    first, *others = hinted or found
    for other in others:
        if (both := found[first] & found[other]) and not first.samefile(other):
            raise InputError(
                f"both {first} and {other} hold {min(both)}: put the annotated images in {root / 'images'}"
            )
    return first


def _with_the_rest(first: Path, sample: list[str], root: Path) -> list[Path]:
    """Neighbours that share none of its names, as COCO's val2014 beside train2014."""
    known = _held(first, sample)
    if len(known) == len(set(sample)) or root not in first.parents:
        return []
    neighbours = {folder: _held(folder, sample) for folder, _ in walk(first.parent, 2)}
    return [folder for folder, held in neighbours.items() if held and not held & known]


def _in_one_of(folders: list[Path], name: str) -> Path:
    return next((folder for folder in folders[1:] if _held(folder, [name])), folders[0]) / name
