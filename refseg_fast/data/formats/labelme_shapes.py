"""LabelMe's shapes as masks. Outlines are filled by pycocotools' rule, as every other layout's are."""

import base64
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from refseg_fast.data import masks
from refseg_fast.data.image_files import Size, decoded, opened_image
from refseg_fast.errors import InputError

Shape = dict[str, Any]

_CIRCLE_CORNERS = 360


def has_area(shape: Shape) -> bool:
    return shape.get("shape_type") not in ("point", "points", "line", "linestrip")


def draw_shapes(layers: Iterable[tuple[Shape, bool]], size: Size) -> str:
    """Each shape in turn is added to the mask, or with False taken out of it."""
    mask = masks.union([], size)
    for shape, is_added in layers:
        drawn = draw_shape(shape, size)
        mask = masks.union([mask, drawn], size) if is_added else masks.without(mask, drawn, size)
    return mask


def draw_shape(shape: Shape, size: Size) -> str:
    kind = shape.get("shape_type") or "polygon"
    if kind not in ("polygon", "rectangle", "oriented_rectangle", "rotation", "circle", "mask"):
        raise InputError(f"the shape_type {kind!r} is not read: draw it as a polygon")
    try:
        points = np.array(shape["points"], float).reshape(len(shape["points"]), 2)
        if kind == "mask":
            return _pasted(base64.b64decode(shape["mask"]), round(points[0, 0]), round(points[0, 1]), size)
        if kind == "rectangle":
            points = np.array(masks.rectangle(*points.min(0), *points.max(0)))
        elif kind == "circle":
            centre, edge = points
            angles = np.linspace(0, 2 * math.pi, _CIRCLE_CORNERS, endpoint=False)
            points = centre + math.dist(centre, edge) * np.stack([np.cos(angles), np.sin(angles)], 1)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError):
        raise InputError(f"a {kind} lacks its [x, y] points or its pixels: draw it again") from None
    return masks.from_segmentation([points.ravel()], size)


def _pasted(png: bytes, left: int, top: int, size: Size) -> str:
    """A mask shape holds the pixels of its box alone."""
    with opened_image(png) as image:
        patch = np.asarray(decoded(image).convert("L")) > 0
    whole = Image.new("1", size[::-1])
    whole.paste(Image.fromarray(patch), (left, top))
    return masks.encode(np.asarray(whole))
