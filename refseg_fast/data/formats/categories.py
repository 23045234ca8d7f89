"""Where the only text is a category's name, the name means all of that category's objects in the photo."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from refseg_fast.data import masks
from refseg_fast.data.formats.source import Annotation, Draw
from refseg_fast.data.image_files import Size
from refseg_fast.text.parsers import clean_text


class Instance(NamedTuple):
    id: str
    """The first instance of a name gives the expression its id."""
    columns: dict[str, str]
    """Its "category", and perhaps its "supercategory"."""
    mask: Draw | None
    """None for what has no area, such as a point."""
    is_ignored: bool = False
    """A crowd, or an object of which only the box is known."""


@functools.lru_cache(1 << 14)
def spoken(label: str) -> str:
    return label.replace("_", " ").strip()


@functools.lru_cache(1 << 14)
def _plain(label: str) -> str:
    return clean_text(spoken(label))


def by_category(
    image: Path, origin: str, frame: Size | None, instances: Sequence[Instance], ignored: Sequence[Draw] = ()
) -> list[Annotation]:
    """An annotation for each name that has an object in the photo. `ignored` holds for all of them."""
    by_name: dict[str, list[Instance]] = {}
    for instance in instances:
        by_name.setdefault(_plain(instance.columns["category"]), []).append(instance)
    # Anything may lie in a region that is ignored for every name.
    labels = frozenset([*by_name, "?"] if ignored else by_name)
    annotations = []
    for group in by_name.values():
        objects = [i.mask for i in group if i.mask and not i.is_ignored]
        crowds = [i.mask for i in group if i.mask and i.is_ignored]
        if objects:
            first = next(instance for instance in group if instance.mask)
            name = first.columns["category"]
            annotation = Annotation(
                image,
                f"{origin}, {name}",
                [(first.id, spoken(name))],
                objects,
                frame=frame,
                ignore=functools.partial(_ignored, crowds, objects, ignored) if crowds or ignored else None,
                columns=first.columns,
                photo_labels=labels,
                is_complete=len(objects) == len(group),
            )
            annotations.append(annotation)
    return annotations


def _ignored(crowds: list[Draw], objects: list[Draw], regions: Sequence[Draw], size: Size) -> str:
    """An object that lies in a crowd still counts."""
    crowd, known = (masks.union([draw(size) for draw in draws], size) for draws in (crowds, objects))
    return masks.union([masks.without(crowd, known, size), *(draw(size) for draw in regions)], size)
