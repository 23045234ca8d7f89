"""ReasonSeg: sentences in `text`, with LabelMe's shapes labelled `target`, `ignore` or `flag`."""

import functools
from pathlib import Path
from typing import Any

from refseg_fast.data import masks
from refseg_fast.data.formats.json_files import read_json
from refseg_fast.data.formats.labelme_shapes import Shape, draw_shape, draw_shapes
from refseg_fast.data.formats.source import Annotation
from refseg_fast.data.image_files import Size
from refseg_fast.errors import InputError


def read(file: Path) -> Any:
    """Some of the published files are in Windows' encoding, and its authors read them so."""
    try:
        return read_json(file)
    except InputError:
        return read_json(file, encoding="cp1252")


def annotation(image: Path, origin: str, id: str, document: dict[str, Any]) -> Annotation:
    if not all(isinstance(text, str) for text in document["text"]):
        raise ValueError('"text" is not a list of sentences')
    shapes = [shape for shape in document["shapes"] if shape["label"].lower() != "flag"]
    kinds = set(map(_is_ignored, shapes))
    columns = {"is_sentence": str(document["is_sentence"]).lower()} if "is_sentence" in document else {}
    return Annotation(
        image,
        origin,
        [(f"{id}_{number}", text) for number, text in enumerate(document["text"])],
        functools.partial(_draw, shapes, False) if False in kinds else [],
        ignore=functools.partial(_draw, shapes, True) if True in kinds else None,
        columns=columns,
    )


def _is_ignored(shape: Shape) -> bool:
    return "ignore" in shape["label"].lower()


def _draw(shapes: list[Shape], ignored: bool, size: Size) -> str:
    """Its authors paint the smaller shapes over the larger."""
    shapes = sorted(shapes, key=lambda shape: -masks.area(draw_shape(shape, size), size))
    return draw_shapes([(shape, _is_ignored(shape) == ignored) for shape in shapes], size)
