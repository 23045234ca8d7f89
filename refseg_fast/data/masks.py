"""From masks as people store them to COCO's run-length encoding, the form that prepared data keeps."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from refseg_fast.data.image_files import Size, max_pixels, opened_image
from refseg_fast.errors import InputError

PROPORTIONS_TOLERANCE = 0.03

# pycocotools' decode sets off this warning under NumPy 2.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, r"pycocotools\.")

_TRANSPARENT = -1


def encode(mask: np.ndarray) -> str:
    from pycocotools import mask as coco

    return coco.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"].decode()


def decode(counts: str, size: Size) -> np.ndarray:
    from pycocotools import mask as coco

    return coco.decode({"size": list(size), "counts": counts})


def is_empty(counts: str, size: Size) -> bool:
    from pycocotools import mask as coco

    return bool(coco.area({"size": list(size), "counts": counts}) == 0)


def check_size(name: object, found: tuple[int, ...], size: Size) -> None:
    if tuple(found) != tuple(size):
        shown = "×".join(map(str, found[::-1]))
        raise InputError(
            f"{name} is {shown}, and its image {size[1]}×{size[0]}: they must have one size".lstrip()
        )


def check_proportions(image: Path, size: Size, frame: Size) -> None:
    """Masks that were drawn for `frame` fit an image that has been resized, but not one cropped or turned."""
    is_possible = min(frame) > 0 and frame[0] * frame[1] <= max_pixels()
    if not is_possible or abs(size[0] * frame[1] / (size[1] * frame[0]) - 1) > PROPORTIONS_TOLERANCE:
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
    from pycocotools import mask as coco

    try:
        one_part = isinstance(segmentation, dict) or (
            segmentation and isinstance(segmentation[0], int | float)
        )
        parts = [_part(part, size) for part in ([segmentation] if one_part else segmentation)]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError("the segmentation is neither COCO polygons nor a valid RLE") from None
    drawn = [part for part in parts if part is not None]
    return coco.merge(drawn)["counts"].decode() if drawn else encode(np.zeros(size))


def _part(part: Any, size: Size) -> Any:
    """pycocotools trusts its input, and would read a bad one as noise or write past its buffer."""
    from pycocotools import mask as coco

    if not isinstance(part, dict):
        points = np.asarray(part, float)
        if points.ndim != 1 or len(points) % 2 or not (np.abs(points) < 10 * max(size) + 1000).all():
            raise ValueError
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        return coco.frPyObjects([points.tolist()], *size)[0] if len(points) >= 6 else None
    check_size("the RLE", part["size"], size)
    if isinstance(part["counts"], list):
        if sum(part["counts"]) != size[0] * size[1] or min(part["counts"]) < 0:
            raise ValueError
        return coco.frPyObjects(part, *size)
    counts = part["counts"].decode() if isinstance(part["counts"], bytes) else part["counts"]
    if encode(decode(counts, size)) != counts:
        raise ValueError
    return {"size": list(size), "counts": counts}


def read_mask_file(path: Path, size: Size, value: int | list[int] | None = None) -> np.ndarray:
    """The pixels with `value`; without one, those of the file's only label.

    A label is a grey level, a palette index or a colour. The background is transparent, or else black.
    """
    with opened_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        check_size("", image.size[::-1], size)
        plain = image.mode in ("1", "L", "F") or image.mode.startswith("I")
        if plain:
            labels = colours = np.asarray(image) + np.int32(0)
        else:
            rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
            colours = np.where(rgba[..., 3] == 0, _TRANSPARENT, _packed(*np.moveaxis(rgba[..., :3], 2, 0)))
            labels = np.asarray(image) if image.mode == "P" else colours
        indexed = plain or image.mode == "P"
    if value is not None:
        if isinstance(value, list):
            mask = colours == (value[0] if plain and len(set(value)) == 1 else _packed(*value))
        else:
            mask = labels == (value if indexed else _packed(value, value, value))
        if not mask.any():
            raise InputError(f"{path} has no pixel of mask_value {value}")
        return mask
    # A palette may put its background at any index.
    background = next(
        (labels[where].min() for where in (colours == _TRANSPARENT, colours == 0) if where.any()), 0
    )
    mask = labels != background
    found = np.unique(labels[mask]).tolist()
    if len(found) > 1:
        names = [label if indexed else [label >> 16, label >> 8 & 255, label & 255] for label in found[:4]]
        more = ", …" if len(found) > len(names) else ""
        raise InputError(
            f"{path} has {len(found)} labels ({', '.join(map(str, names))}{more}): "
            "pick one with mask_value, or save the mask as a PNG with hard edges"
        )
    return mask


def _packed(red: Any, green: Any, blue: Any) -> Any:
    return red << 16 | green << 8 | blue
