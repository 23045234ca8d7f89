"""The one rule that tells a mask with soft or lossy edges from a map of several labels."""

import numpy as np

# Whole numbers below this are labels, and too close together for anything to lie between them.
LOWEST_SOFT_LEVEL = 32
# An edge has few flat or detached pixels, and a label has few others.
_LARGEST_ODD_SHARE = 0.25


def cut_halfway(planes: np.ndarray, is_lossy: bool) -> np.ndarray | None:
    """The object in `[H,W,C]` values from 0 to 255. None unless they are black, one colour, and edges."""
    from scipy import ndimage

    # Resizing and rounding leave white a few steps short.
    planes = np.where(planes >= 252, 255, planes)
    strength = planes.max(2)
    if strength.max() < LOWEST_SOFT_LEVEL:
        return None
    colour = _commonest(planes[strength >= 0.75 * strength.max()])
    level = colour.max()
    mask = strength > level / 2
    background = np.zeros_like(colour) if mask.all() else _commonest(planes[~mask])
    # A faint smudge has a peak, and no level.
    has_level = level >= 230 or (np.abs(strength[mask] - level) < level / 10).mean() > 0.3
    if not has_level or background.max() > level / 8:
        return None

    others = (planes != colour).any(2) & (planes != background).any(2)
    if not others.any():
        return None if background.any() and not is_lossy else mask
    box = tuple(slice(max(side.start - 4, 0), side.stop + 4) for side in ndimage.find_objects(others + 0)[0])
    if _has_third_level(planes[box] / level, colour / level):
        return None
    # A lossy format keeps no label exactly, and leaves faint blocks and specks of its own.
    if not is_lossy and (
        _has_flat_label(planes[box], others[box]) or _has_thin_label(strength, others, mask)
    ):
        return None
    return mask


def _commonest(colours: np.ndarray) -> np.ndarray:
    codes = colours.round().astype(np.int32) @ 256 ** np.arange(colours.shape[1])
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    return colours[first[counts.argmax()]]


def _spread(planes: np.ndarray, side: int) -> np.ndarray:
    """How much the values differ in the square around each pixel."""
    from scipy import ndimage

    return ndimage.morphological_gradient(planes, (side, side, 1)).max(2)


def _has_flat_label(planes: np.ndarray, others: np.ndarray) -> bool:
    """A label that was stored exactly, however near to the two levels it is."""
    from scipy import ndimage

    # Many values may be noise, which enlarging has made flat in small squares.
    side = 3 if len(np.unique(planes[others])) < 8 else 9
    flat = ndimage.maximum_filter(others & (_spread(planes, side) == 0), side)
    return bool(flat[others].mean() > 0.5)


def _has_third_level(planes: np.ndarray, colour: np.ndarray) -> bool:
    """An area that is far from both levels and does not slope, with or without noise."""
    from scipy import ndimage

    far = np.minimum(planes.max(2), np.abs(planes - colour).max(2)) > 0.2
    if not far.any():
        return False
    smooth = ndimage.uniform_filter(planes, (3, 3, 1))
    level_ground = far & (_spread(smooth, 3) < 1 / 12)
    return bool(
        level_ground[far].mean() > _LARGEST_ODD_SHARE
        or ndimage.minimum_filter(far & (_spread(smooth, 3) < 1 / 60), 3).any()
    )


def _has_thin_label(strength: np.ndarray, others: np.ndarray, mask: np.ndarray) -> bool:
    """A line or a dot that is no edge, as it touches no object."""
    from scipy import ndimage

    parts, _ = ndimage.label(strength > 0, np.ones((3, 3)))
    detached = others & ~np.isin(parts, np.unique(parts[mask & ~others]))
    # Noise is faint, and comes in specks or in many values.
    is_one_line = len(np.unique(strength[detached])) == 1 and np.bincount(parts[detached]).max() >= 8
    if not is_one_line:
        detached &= strength > strength.max() / 8
    return bool(detached[others].mean() > _LARGEST_ODD_SHARE)
