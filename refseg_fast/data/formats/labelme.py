"""LabelMe: one JSON file for each image. ReasonSeg's files are LabelMe's with sentences."""

import base64
import collections
import functools
import os
from pathlib import Path
from typing import Any

from refseg_fast.data.cache_folder import extracted
from refseg_fast.data.formats import reasonseg
from refseg_fast.data.formats.categories import Instance, by_category
from refseg_fast.data.formats.coco import frame_of
from refseg_fast.data.formats.folders import FileSource, files_under
from refseg_fast.data.formats.json_files import first_list, read_json
from refseg_fast.data.formats.labelme_shapes import Shape, draw_shapes, has_area
from refseg_fast.data.formats.source import Annotation, Draw, Reading, counted
from refseg_fast.data.image_files import SUFFIXES
from refseg_fast.errors import InputError

IGNORED, BACKGROUND = "__ignore__", "_background_"
_DEPTH = 12


class LabelMeSource(FileSource):
    suffixes = (".json",)
    has_shards = True
    upright = True
    # A label that people typed for one photo may describe something unlabelled in another.
    photos_to_be_a_category = 3

    @classmethod
    def reads(cls, file: Path) -> bool:
        return first_list(file, "annotations", "shapes")[0] == "shapes"

    def annotation_files(self) -> list[Path]:
        # A damaged file shows by its image, and must not be passed over in silence.
        files = files_under(self.path, self.suffixes, _DEPTH)
        return [file for file in files if self.reads(file) or _beside(file)]

    def names_for(self, file: Path) -> list[str]:
        # The file is named after its photo, which may be that of a train.
        return super().names_for(file)[1:]

    def read(self, split: str | None) -> Reading:
        annotations: list[Annotation | InputError] = []
        counts: collections.Counter[str] = collections.Counter()
        for file in self.inputs(split):
            try:
                annotations += self._read_file(file, counts)
            except InputError as error:
                annotations.append(error)
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                problem = f"{error} is missing" if isinstance(error, KeyError) else error
                annotations.append(
                    InputError(f"{file} is not a whole LabelMe file ({problem}): save it again")
                )
        return annotations, counted(counts) + self.other_splits(split)

    def _read_file(self, file: Path, counts: collections.Counter[str]) -> list[Annotation]:
        name = file.relative_to(self.path) if file != self.path else Path(file.name)
        id = "_".join(name.with_suffix("").parts)
        document = (
            reasonseg.read(file) if first_list(file, "text", "shapes")[0] == "text" else read_json(file)
        )
        image = self._image(file, document)
        if isinstance(document.get("text"), list):
            return [reasonseg.annotation(image, str(name), id, document)]
        frame = frame_of({"height": document.get("imageHeight"), "width": document.get("imageWidth")})
        instances, ignored = _instances(id, document["shapes"], counts)
        annotations = by_category(image, str(name), frame, instances, ignored)
        counts["[image has|images have] no object, and [is|are] left out"] += not annotations
        return annotations

    def _image(self, file: Path, document: dict[str, Any]) -> Path:
        written = Path(
            os.path.normpath(file.parent / str(document.get("imagePath") or "").replace("\\", "/"))
        )
        is_there, embedded = os.path.isfile(written), document.get("imageData")  # noqa: PTH113 - Path's fails on a long name
        if is_there and written.stem == file.stem:
            return written
        # Once files are renamed, imagePath is stale, and may even name another photo.
        if embedded:
            return extracted(base64.b64decode(embedded))
        if beside := _beside(file):
            return beside
        if not document.get("imagePath"):
            return file.with_suffix(".jpg")
        moved = (folder / written.name for folder in (file.parent, file.parent.parent / "images"))
        return written if is_there else next(filter(os.path.isfile, moved), written)


def _beside(file: Path) -> Path | None:
    images = (file.with_suffix(spelled) for suffix in SUFFIXES for spelled in (suffix, suffix.upper()))
    return next(filter(os.path.isfile, images), None)


def _instances(
    id: str, shapes: list[Shape], counts: collections.Counter[str]
) -> tuple[list[Instance], list[Draw]]:
    """Shapes with one label and one group_id are one object. Background is cut out of what lies under it."""
    objects: dict[tuple[str, object], list[tuple[Shape, bool]]] = {}
    for number, shape in enumerate(shapes):
        label, group = shape["label"], shape.get("group_id")
        if not isinstance(label, str | int):
            raise ValueError(f"shape {number + 1} has no label")
        counts["[point or line is|points and lines are] left out, having no area"] += not has_area(shape)
        if label == BACKGROUND:
            for layers in objects.values():
                layers += [(shape, False)] if layers and has_area(shape) else []
        else:
            layers = objects.setdefault((str(label), number if group in (None, "") else str(group)), [])
            layers += [(shape, True)] if has_area(shape) else []
    instances: list[Instance] = []
    ignored: list[Draw] = []
    for (label, _), layers in objects.items():
        draw = functools.partial(draw_shapes, layers) if layers else None
        if label != IGNORED:
            instances.append(Instance(f"{id}_{len(instances)}", {"category": label}, draw))
        elif draw:
            ignored.append(draw)
    return instances, ignored
