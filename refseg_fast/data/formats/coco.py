"""COCO instances, as COCO, CVAT, Roboflow and others write them."""

import array
import collections
import contextlib
import functools
import re
from pathlib import Path
from typing import Any

from refseg_fast.data import masks, units
from refseg_fast.data.formats.categories import Instance, by_category
from refseg_fast.data.formats.folders import FileSource
from refseg_fast.data.formats.image_folders import find_images
from refseg_fast.data.formats.json_files import first_list, read_json
from refseg_fast.data.formats.source import Annotation, Reading, counted
from refseg_fast.data.formats.spellings import split_in
from refseg_fast.data.image_files import Size
from refseg_fast.errors import InputError

_BOXES = "[object has|objects have] a box and no mask, and [is|are] ignored"


class CocoSource(FileSource):
    suffixes = (".json",)
    upright = True
    photos_to_be_a_category = 1

    @classmethod
    def reads(cls, file: Path) -> bool:
        key, start = first_list(file, "annotations", "shapes")
        is_another_task = b'"segmentation"' not in start and re.search(rb'"(caption|segments_info)"', start)
        return key == "annotations" and not is_another_task and first_list(file, "images")[0] != ""

    def annotation_files(self) -> list[Path]:
        # Beside them, COCO keeps its keypoints and its stuff in the same layout.
        files = super().annotation_files()
        return [file for file in files if file.name.startswith("instances")] or files

    def read(self, split: str | None) -> Reading:
        annotations: list[Annotation] = []
        counts: collections.Counter[str] = collections.Counter()
        for file in self.inputs(split):
            try:
                annotations += self._read_file(file, counts)
            except InputError:
                raise
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                problem = f"{error} is missing" if isinstance(error, KeyError) else error
                raise InputError(f"{file} is not whole COCO instances ({problem}): export it again") from None
        if counts[_BOXES] and not annotations:
            raise InputError(f"{self.path} has boxes, not masks: export the segmentations")
        return annotations, counted(counts) + self.other_splits(split)

    def _read_file(self, file: Path, counts: collections.Counter[str]) -> list[Annotation]:
        coco = read_json(file, compact_polygons)
        images, categories = by_id(coco["images"], "images"), by_id(coco["categories"], "categories")
        columns = {id: _columns(category) for id, category in categories.items()}
        units.refuse_fractions(file, (entry.get("segmentation") for entry in coco["annotations"]))
        used = {plain_id(entry["category_id"]) for entry in coco["annotations"]}
        parents = _parents([columns[id] for id in used & columns.keys()])
        instances = collections.defaultdict(list)
        for entry in coco["annotations"]:
            image, category = plain_id(entry["image_id"]), plain_id(entry["category_id"])
            if image not in images or category not in categories:
                absent = f"image {image}" if image not in images else f"category {category}"
                raise ValueError(f"annotation {entry.get('id')} names {absent}, which is not listed")
            id = self.id_prefix(file) + re.sub(r"[^\w.-]", "-", f"{image}_{category}")
            instances[image].append(_instance(id, entry, columns[category], counts))
            # A "car" whose supercategory is "vehicle" is one more "vehicle", with no mask under that name.
            if (parent := columns[category].get("supercategory", "")) in parents:
                instances[image].append(Instance(id, {"category": parent}, None))
        files = self._images(file, [images[id]["file_name"] for id in instances])
        annotations = []
        for id, listed in images.items():
            found = []
            if id in instances:
                origin = f"{file.name}, image {id}"
                found = by_category(files[listed["file_name"]], origin, frame_of(listed), instances[id])
            counts["[image has|images have] no object, and [is|are] left out"] += not found
            annotations += found
        return annotations

    def _images(self, file: Path, names: list[str]) -> dict[str, Path]:
        is_apart = file.parent.name.lower().startswith(("annotation", "label", "json"))
        root = file.parent.parent if is_apart else file.parent
        subset = re.sub(r"^instances?_|_?annotations?_?|\.coco$", "", file.stem)
        if not subset or (split_in(file.parent.name) and not split_in(subset)):
            subset = file.parent.name
        usual = [root / "images" / subset, root / subset, root / subset / "images", file.parent]
        usual += [root / "images", root / "data", root, root.parent / "images" / subset, root.parent]
        top = self.path if self.path in root.parents else root
        return find_images(names, usual, top, split_in(subset) or subset)


def compact_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """As lists of Python's floats, COCO's polygons would take four times the memory."""
    if isinstance(parts := entry.get("segmentation"), list) and parts:
        entry.pop("bbox", None)
        with contextlib.suppress(TypeError, OverflowError):
            entry["segmentation"] = [array.array("d", part) for part in masks.parts_of(parts)]
    return entry


def plain_id(id: Any) -> str:
    """Tools write 7, "7" and 7.0."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(plain_id(entry["id"]), entry) != entry:
            raise ValueError(f"two {what} have the id {entry['id']}")
    return found


def frame_of(image: dict[str, Any]) -> Size | None:
    height, width = (int(float(image.get(key) or 0)) for key in ("height", "width"))
    return (height, width) if height and width else None


def _columns(category: dict[str, Any]) -> dict[str, str]:
    if not isinstance(category["name"], str | int):
        raise ValueError(f"category {category['id']} has no name")
    columns, parent = {"category": str(category["name"])}, category.get("supercategory")
    return columns | {"supercategory": str(parent)} if parent and parent != "none" else columns


def _parents(used: list[dict[str, str]]) -> set[str]:
    """The names in use that others have as their supercategory. Roboflow's is the whole project's."""
    parents = {columns.get("supercategory", "") for columns in used}
    above_others = {c.get("supercategory") for c in used if c.get("supercategory") != c["category"]}
    return {c["category"] for c in used if c["category"] in above_others} if len(parents) > 1 else set()


def _instance(
    id: str, entry: dict[str, Any], columns: dict[str, str], counts: collections.Counter[str]
) -> Instance:
    if segmentation := entry.get("segmentation"):
        is_crowd = _is_crowd(entry, columns)
        counts["[crowd is|crowds are] ignored"] += is_crowd
        return Instance(id, columns, functools.partial(masks.from_segmentation, segmentation), is_crowd)
    if not entry.get("bbox"):
        counts["[object has|objects have] neither a mask nor a box, and [is|are] left out"] += 1
        return Instance(id, columns, None)
    counts[_BOXES] += 1
    x, y, width, height = map(float, entry["bbox"])
    box = masks.rectangle(x, y, x + width, y + height)
    return Instance(id, columns, functools.partial(masks.from_segmentation, box), True)


def _is_crowd(entry: dict[str, Any], columns: dict[str, str]) -> bool:
    """CVAT and the supervision library set `iscrowd` on any mask that they write as an RLE."""
    flag, attributes = entry.get("iscrowd"), entry.get("attributes")
    if isinstance(attributes, dict) and "occluded" in attributes:
        flag = attributes.get("is_crowd")
    elif columns.get("supercategory") == "common-objects":
        flag = False
    return str(flag).lower() in ("1", "1.0", "true")
