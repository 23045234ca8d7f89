"""From an image file to the pixels of one object."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from refseg_fast.data.image_files import Size, decoded, opened_image
from refseg_fast.data.masks import check_size
from refseg_fast.data.two_levels import LOWEST_SOFT_LEVEL, cut_halfway
from refseg_fast.errors import InputError

MaskValue = int | list[int] | None

_TRANSPARENT = -1
_LABELS_SHOWN = 4


class _Pixels(NamedTuple):
    labels: np.ndarray
    """`[H,W]`: a grey level, a palette index or a packed colour."""
    colours: np.ndarray
    """`[H,W]`: the grey level or the packed colour, or `_TRANSPARENT`."""
    planes: np.ndarray
    """`[H,W,1]` grey levels, or `[H,W,3]` colours."""
    alpha: np.ndarray | None
    """Where the background is transparent."""
    has_numbers: bool
    """Whether a label is a number, and not a colour."""
    is_lossy: bool


def read_mask_file(path: Path, size: Size, value: MaskValue = None, *, soft: bool = True) -> np.ndarray:
    """The pixels with `value`; without one, those of the file's only object.

    A label is a grey level, a palette index or a colour. The background is transparent, or else black.
    Without `soft`, the levels of a soft edge count as labels.
    """
    with opened_image(path) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InputError("has several pages or frames: save each mask in a file of its own")
        pixels = _pixels(decoded(image), _is_lossy(image, path))
    check_size(path, pixels.labels.shape, size)
    if pixels.is_lossy and pixels.alpha is None and 0 < pixels.planes.max() < LOWEST_SOFT_LEVEL:
        raise InputError(f"{path} is too dark to have survived its lossy format: save the mask as a PNG")
    return _only_object(path, pixels, soft) if value is None else _chosen_object(path, pixels, value)


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return b"VP8 " in path.read_bytes()
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))


def _pixels(image: Image.Image, is_lossy: bool) -> _Pixels:
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        grey = np.asarray(image.convert("L") if image.mode == "1" else image)
        if not np.isfinite(grey).all():
            raise InputError("has values that are not numbers: save the background as 0")
        labels = (grey > 0 if image.mode == "1" else grey) + np.int32(0)
        clear = grey == image.info.get("transparency", np.nan)
        if not clear.any():
            return _Pixels(labels, labels, grey[..., None], None, True, is_lossy)
        return _Pixels(labels, np.where(clear, _TRANSPARENT, labels), grey[..., None], ~clear, True, is_lossy)
    rgba = np.asarray(image.convert("RGBA"))
    planes, alpha = rgba[..., :3], rgba[..., 3]
    colours = _packed(*np.moveaxis(planes.astype(np.int32), 2, 0))
    least, most = alpha.min(), alpha.max()
    is_clear = least <= most / 16 or (least < most / 2 and colours.min() == colours.max())
    if is_clear:
        colours[alpha <= most / 2] = _TRANSPARENT
    labels = np.asarray(image) if image.mode == "P" else colours
    return _Pixels(labels, colours, planes, alpha if is_clear else None, image.mode == "P", is_lossy)


def _only_object(path: Path, pixels: _Pixels, soft: bool) -> np.ndarray:
    mask = pixels.colours != (0 if pixels.alpha is None else _TRANSPARENT)
    if pixels.has_numbers and pixels.planes.shape[2] == 3 and pixels.alpha is None:
        # A palette may put its background at any index, and may give labels one colour.
        mask = pixels.labels != (0 if mask.all() else pixels.labels[~mask].min())
    found = pixels.labels[mask]
    if not found.size or found.min() == found.max():
        return mask
    # Labels that a palette draws alike are labels all the same.
    colours = pixels.colours[mask]
    cut = _two_level_object(pixels) if 0 < colours.min() < colours.max() or pixels.alpha is not None else None
    if cut is not None and soft:
        return cut
    if pixels.is_lossy:
        raise _lossy_labels(path)
    labels = np.unique(found).tolist()
    names = [label if pixels.has_numbers else _unpacked(label) for label in labels[:_LABELS_SHOWN]]
    more = ", …" if len(labels) > len(names) else ""
    raise InputError(
        f"{path} has {len(labels)} labels ({', '.join(map(str, names))}{more}): pick one with mask_value"
    )


def _chosen_object(path: Path, pixels: _Pixels, value: int | list[int]) -> np.ndarray:
    if isinstance(value, list):
        is_grey = pixels.planes.shape[2] == 1 and len(set(value)) == 1
        mask = pixels.colours == (value[0] if is_grey else _packed(*value))
    else:
        mask = pixels.labels == (value if pixels.has_numbers else _packed(value, value, value))
    if not pixels.is_lossy and not mask.any():
        raise InputError(f"{path} has no pixel of mask_value {value}: give a value that it holds")
    # In a two-level mask, the value of either level stands for its edge too.
    cut = _two_level_object(pixels)
    if cut is not None:
        named = pixels.planes[mask][0] if mask.any() else np.array(value)
        for side in (cut, ~cut):
            typical = np.median(pixels.planes[side], 0) if side.any() else np.inf
            if np.abs(typical - named).max() <= (LOWEST_SOFT_LEVEL if pixels.is_lossy else 0):
                return side if pixels.is_lossy or mask.sum() >= side.sum() / 2 else mask
    if pixels.is_lossy:
        raise _lossy_labels(path)
    return mask


def _two_level_object(pixels: _Pixels) -> np.ndarray | None:
    planes = pixels.planes.astype(np.float32)
    if pixels.alpha is not None:
        inside = pixels.colours != _TRANSPARENT
        # Soft edges take on other colours, and a lossy format adds noise.
        core = planes[pixels.alpha == pixels.alpha.max()]
        errors = np.abs(core - np.median(core, 0)).max(1)
        is_one_colour = errors.mean() < 8 if pixels.is_lossy else not errors.any()
        if is_one_colour:
            return inside
        # The edge may be in the colours, with black made transparent. Black that shows is a label.
        if not core.any(1).all():
            return None
        planes[~inside] = 0
    if planes.min() < 0 or planes.max() > 65535:
        return None
    if pixels.planes.dtype.kind == "f" and planes.max() <= 1:
        planes *= 255
    elif planes.max() > 255:
        planes /= 257
    return cut_halfway(planes, pixels.is_lossy)


def _lossy_labels(path: Path) -> InputError:
    return InputError(f"{path} has labels that its lossy format has blurred: save the mask as a PNG")


def _packed(red: Any, green: Any, blue: Any) -> Any:
    return red << 16 | green << 8 | blue


def _unpacked(colour: int) -> list[int]:
    return [colour >> 16, colour >> 8 & 255, colour & 255]
