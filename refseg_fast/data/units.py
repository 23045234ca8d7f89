"""Tells polygons in other units from those in pixels, which would otherwise be specks in a corner."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refseg_fast.data.image_files import Size
from refseg_fast.data.masks import parts_of
from refseg_fast.errors import InputError

# Tools let a point lie a little outside the image.
_OVERSHOOT = 1.05
_FRACTIONS = "run from 0 to 1, as YOLO's do"


class Reach(NamedTuple):
    """Of the distinct polygons among some segmentations."""

    polygons: int
    x: float
    y: float
    has_fractions: bool


_IN_PIXELS = Reach(0, math.inf, math.inf, False)


def reach_of(segmentations: Iterable[Any]) -> Reach:
    polygons = []
    for segmentation in segmentations:
        # What is no polygon is an RLE, or is refused where it is drawn.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            points = np.concatenate([np.asarray(part, float) for part in parts_of(segmentation)])
            if len(points) >= 6 and np.isfinite(points).all():
                polygons.append(points.reshape(-1, 2))
                if points.max() > 100 * _OVERSHOOT:
                    return _IN_PIXELS
    if not polygons:
        return _IN_PIXELS
    points = np.concatenate(polygons)
    x, y = points.max(0).tolist()
    return Reach(len({polygon.tobytes() for polygon in polygons}), x, y, bool((points % 0.5).any()))


def refuse_fractions(file: Path, segmentations: Iterable[Any]) -> None:
    """For a layout that no tool writes in percent, but that converters from YOLO get wrong."""
    reach = reach_of(segmentations)
    if max(reach.x, reach.y) <= _OVERSHOOT:
        raise InputError(f"{file}: {_in_other_units(_FRACTIONS)}")


def _in_other_units(units: str, remedy: str = "") -> InputError:
    return InputError(
        f"the polygon's numbers {units}, and must be pixels: "
        f"multiply x by the image's width and y by its height{remedy}"
    )


def check_pixels(segmentation: Any, dataset: Reach, size: Size) -> None:
    """A single small object may lie in the corner, so percentages show only in the dataset as a whole."""
    own = reach_of([segmentation])
    if (max(own.x, own.y) <= _OVERSHOOT and own.has_fractions) or max(dataset.x, dataset.y) <= _OVERSHOOT:
        raise _in_other_units(_FRACTIONS)
    if own.polygons and _is_percent(dataset, size):
        raise _in_other_units("seem to be in percent, as Label Studio's are", ", over 100")


def _is_percent(dataset: Reach, size: Size) -> bool:
    height, width = size
    if max(dataset.x, dataset.y) > 100 * _OVERSHOOT:
        return False
    if dataset.has_fractions and (dataset.x > 1.2 * width or dataset.y > 1.2 * height) and max(size) <= 100:
        return True
    corner = min(1, 100 / height) * min(1, 100 / width)
    chance = corner**dataset.polygons
    if dataset.has_fractions:
        return corner < 0.4 and chance < 0.15
    return corner < 0.4 and chance < 1e-4 and max(dataset.x, dataset.y) > 50
