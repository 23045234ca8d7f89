"""COCO's polygons and its run-length encoding, which is the form that prepared data keeps."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from refseg_fast.data.image_files import Size, max_pixels
from refseg_fast.errors import InputError

PROPORTIONS_TOLERANCE = 0.03
MAX_OUTLINE = 5_000_000

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

# pycocotools' decode sets off this warning under NumPy 2.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, r"pycocotools\.")


def encode(mask: np.ndarray) -> str:
    from pycocotools import mask as coco

    return coco.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"].decode()


def decode(counts: str, size: Size) -> np.ndarray:
    from pycocotools import mask as coco

    return coco.decode({"size": list(size), "counts": counts})


def area(counts: str, size: Size) -> int:
    from pycocotools import mask as coco

    return int(coco.area({"size": list(size), "counts": counts}))


def is_empty(counts: str, size: Size) -> bool:
    return area(counts, size) == 0


def box(counts: str, size: Size) -> Box:
    from pycocotools import mask as coco

    left, top, width, height = coco.toBbox({"size": list(size), "counts": counts}).tolist()
    return left, top, left + width, top + height


def union(parts: Sequence[str], size: Size) -> str:
    from pycocotools import mask as coco

    if len(parts) < 2:
        return parts[0] if parts else _from_runs([size[0] * size[1]], size)
    return coco.merge([{"size": list(size), "counts": counts} for counts in parts])["counts"].decode()


def without(counts: str, removed: str, size: Size) -> str:
    from pycocotools import mask as coco

    rest = _from_runs([0, *_runs(removed)], size)
    both = [{"size": list(size), "counts": part} for part in (counts, rest)]
    return coco.merge(both, intersect=True)["counts"].decode()


def rectangle(left: float, top: float, right: float, bottom: float) -> list[float]:
    """As a polygon."""
    return [left, top, right, top, right, bottom, left, bottom]


def check_size(name: object, found: tuple[int, ...], size: Size) -> None:
    if tuple(found) != tuple(size):
        shown = "×".join(map(str, found[::-1]))
        raise InputError(f"{name} is {shown}, and its image {size[1]}×{size[0]}: they must have one size")


def fits(size: Size, frame: Size) -> bool:
    """Masks that were drawn for `frame` fit an image that has been resized, but not one cropped or turned."""
    is_possible = min(frame) > 0 and frame[0] * frame[1] <= max_pixels()
    return is_possible and abs(size[0] * frame[1] / (size[1] * frame[0]) - 1) <= PROPORTIONS_TOLERANCE


def check_proportions(image: Path, size: Size, frame: Size) -> None:
    if not fits(size, frame):
        raise InputError(
            f"{image} is {size[1]}×{size[0]}, and its annotations are for {frame[1]}×{frame[0]}: "
            "use the image that was annotated"
        )


def scaled(counts: str, frame: Size, size: Size) -> str:
    if frame == size:
        return counts
    picture = Image.fromarray(decode(counts, frame) * 255).resize(size[::-1], Image.Resampling.BILINEAR)
    return encode(np.asarray(picture) > 127)


def from_segmentation(segmentation: Any, size: Size) -> str:
    """The union of a COCO segmentation's parts: polygons, one RLE, or several."""
    try:
        parts = [
            _from_rle(part, size) if isinstance(part, dict) else _from_polygon(part, size)
            for part in parts_of(segmentation)
        ]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError):
        raise InputError(
            "the segmentation is neither COCO polygons, [[x, y, x, y, …]], nor a valid RLE: export it again"
        ) from None
    return union([part for part in parts if part is not None], size)


def parts_of(segmentation: Any) -> Any:
    """Each polygon as x, y, x, y, …, though it may be written as [x, y] points."""
    if isinstance(segmentation, dict) or _is_numbers(segmentation) or _is_points(segmentation):
        segmentation = [segmentation]
    return [[n for point in part for n in point] if _is_points(part) else part for part in segmentation]


def _is_numbers(written: Any) -> bool:
    return isinstance(written, list) and bool(written) and isinstance(written[0], int | float)


def _is_points(written: Any) -> bool:
    is_list = isinstance(written, list) and bool(written)
    return is_list and all(_is_numbers(point) and len(point) == 2 for point in written)


# pycocotools trusts its input, and would read a bad one as noise or write past its buffer.
def _from_polygon(polygon: Any, size: Size) -> str | None:
    from pycocotools import mask as coco

    points = np.asarray(polygon, float)
    if points.ndim != 1 or len(points) % 2 or not (np.abs(points) < 10 * max(size) + 1000).all():
        raise ValueError
    # Fewer than three points enclose nothing, and pycocotools would take two for a box.
    if len(points) < 6:
        return None
    if np.abs(points[2:] - points[:-2]).sum() > MAX_OUTLINE:
        raise InputError(f"a polygon's outline is over {MAX_OUTLINE:,} pixels long: put the mask in a file")
    return coco.frPyObjects([points.tolist()], *size)[0]["counts"].decode()


def _from_rle(rle: dict[str, Any], size: Size) -> str:
    check_size("the RLE", rle["size"], size)
    runs = rle["counts"] if isinstance(rle["counts"], list) else _runs(rle["counts"])
    if sum(runs) != size[0] * size[1] or any(run < 0 or run % 1 for run in runs):
        raise ValueError
    return _from_runs(runs, size)


def _from_runs(runs: list[int], size: Size) -> str:
    from pycocotools import mask as coco

    # Without its empty runs, one mask has one encoding.
    joined = [0]
    for index, run in enumerate(runs):
        if index % 2 != len(joined) % 2:
            joined[-1] += run
        elif run:
            joined.append(run)
    return coco.frPyObjects({"size": list(size), "counts": joined}, *size)["counts"].decode()


def _runs(text: str | bytes) -> list[int]:
    """COCO writes five bits a character, and from the fourth run on the difference to the last but one."""
    runs: list[int] = []
    run = shift = 0
    for character in text.encode() if isinstance(text, str) else bytes(memoryview(text)):
        code = character - ord("0")
        if not 0 <= code < 64 or shift > 30:
            raise ValueError
        run |= (code & 31) << shift
        shift += 5
        if not code & 32:
            if code & 16:
                run -= 1 << shift
            runs.append(run + runs[-2] if len(runs) > 2 else run)
            run = shift = 0
    if shift:
        raise ValueError
    return runs
