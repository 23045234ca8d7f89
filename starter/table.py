"""Writes everything that the starter learns from as one table of JSON Lines."""

import collections
import json
import random
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refseg_fast import open_dataset
from refseg_fast.data import masks
from refseg_fast.data.records import Scene
from starter.colours import colour_map, colour_shares
from starter.phrases import OTHER_NAMES, Thing, absent_phrases, phrases_for

Row = dict[str, Any]

WRITTEN_COPIES = 3
"""An epoch asks once for each row. People's own phrases are few, so their rows are repeated."""
ABSENT_PER_PHOTO = 2
SMALLEST_NAMED = 0.002
"""The share of the photo that a category needs to be asked for by name."""


def write_table(data: Path, table: Path, left_out: Collection[str] = ()) -> None:
    """`data` holds refer/, refcoco-more/ and coco/. No phrase asks for a category that is `left_out`."""
    written = [
        *_rows_as_read(_scenes(data / "refer", "train")),
        *_rows_as_read(_scenes(data / "refcoco-more" / "train.jsonl", None)),
    ]
    banned = {word for name in left_out for word in (name, *OTHER_NAMES.get(name, []))}
    training = [
        row
        for row in [*written * WRITTEN_COPIES, *_coco_rows(data / "coco")]
        if not _names(row, banned, left_out)
    ]
    rows = [row | {"split": "train"} for row in training]
    rows += [row | {"split": "val"} for row in _rows_as_read(_scenes(data / "refer", "val"))]
    table.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _names(row: Row, words: Collection[str], categories: Collection[str]) -> bool:
    text = f" {' '.join(row['text']).lower()} "
    return row.get("category") in categories or any(f" {word}" in text for word in words)


def _scenes(path: Path, split: str | None) -> list[Scene]:
    found = open_dataset(path, split=split).split
    return [found.scene(index) for index in range(found.image_count)]


def _rle(mask: np.ndarray) -> Row:
    return {"size": mask.shape, "counts": masks.encode(mask)}


def _rows_as_read(scenes: Sequence[Scene], smallest: float = 0) -> Iterator[Row]:
    for scene in scenes:
        by_object = collections.defaultdict(list)
        for expression in scene.expressions:
            by_object[expression.object].append(expression)
        for number, expressions in by_object.items():
            mask, ignored = scene.mask(number), scene.ignore(number)
            if mask.mean() >= smallest:
                yield {
                    "image": str(Path(scene.name).absolute()),
                    "text": [expression.text for expression in expressions],
                    "mask": _rle(mask),
                    "ignore": None if ignored is None else _rle(ignored),
                    "category": expressions[0].columns.get("category"),
                }


def _coco_rows(folder: Path) -> Iterator[Row]:
    """Of the photos that `evaluate --data coco` does not score."""
    coco = json.loads((folder / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    by_file = collections.defaultdict(list)
    for annotation in coco["annotations"]:
        by_file[files[annotation["image_id"]]].append(annotation | {"name": names[annotation["category_id"]]})
    scenes, rng = _scenes(folder, "train"), random.Random(0)
    # Drawn as often as they occur, so that a name alone does not tell whether it is absent.
    askable = [expression.text for scene in scenes for expression in scene.expressions]
    for scene in scenes:
        yield from _rows_as_read([scene], SMALLEST_NAMED)
        annotations, pixels = by_file[Path(scene.name).name], scene.image()
        photo, image = list(_things(annotations, pixels)), str(Path(scene.name).absolute())
        crowded = {annotation["name"] for annotation in annotations if annotation["iscrowd"]}
        for thing in photo:
            # In a crowd, only a large object stands out.
            if (thing.name not in crowded or thing.area > 0.04) and (texts := phrases_for(thing, photo, rng)):
                mask = {"size": pixels.shape[:2], "counts": thing.mask}
                yield {"image": image, "text": texts, "mask": mask, "category": thing.name}
        present = {annotation["name"] for annotation in annotations}
        for name in rng.sample([name for name in askable if name not in present], ABSENT_PER_PHOTO):
            yield {
                "image": image,
                "text": absent_phrases(name, photo, rng),
                "no_target": True,
                "category": name,
            }


def _things(annotations: list[Row], pixels: np.ndarray) -> Iterator[Thing]:
    colours, (height, width) = colour_map(pixels[::2, ::2]), pixels.shape[:2]
    for annotation in annotations:
        if annotation["iscrowd"]:
            continue
        counts = masks.from_segmentation(annotation["segmentation"], (height, width))
        mask = masks.decode(counts, (height, width))[::2, ::2]
        rows, columns = np.nonzero(mask)
        if len(rows):
            x, y, foot = 2 * columns.mean() / width, 2 * rows.mean() / height, 2 * rows.max() / height
            shares = colour_shares(colours, mask, torso=annotation["name"] == "person")
            yield Thing(annotation["name"], counts, mask.mean(), x, y, foot, shares)
