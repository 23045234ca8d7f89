import numpy as np
from PIL import Image

# Cyan, which photos seldom hold. The truth's yellow differs from it to colour-blind readers too.
OUTLINE = np.array([0, 230, 255], np.uint8)
TRUE_OUTLINE = np.array([255, 214, 0], np.uint8)
STRIPES = np.array([200, 200, 200], np.uint8)
LONGEST_SIDE = 1600
THUMBNAIL_SIDE = 400
THUMBNAIL_LINE = 3


def overlay(image: np.ndarray, mask: np.ndarray, longest_side: int = LONGEST_SIDE) -> Image.Image:
    """The mask outlined and the rest dimmed. The object keeps its colours, which phrases name."""
    if max(mask.shape) > longest_side:
        image, mask = _fitted(image, longest_side), _fitted(mask != 0, longest_side)
    return Image.fromarray(_outlined(image, mask != 0, OUTLINE, max(1, max(mask.shape) // 250)))


def cutout(image: np.ndarray, mask: np.ndarray) -> Image.Image:
    """RGBA. The colours outside the mask are erased too, as anyone could make them visible again."""
    return Image.fromarray(np.dstack([image, np.full(mask.shape, 255, np.uint8)]) * mask[..., None])


def thumbnail(
    image: np.ndarray, mask: np.ndarray, ignored: np.ndarray | None, *, is_truth: bool = False
) -> Image.Image:
    """An overlay that stays clear when it is small, with the ignored pixels striped."""
    image, inside = _fitted(image, THUMBNAIL_SIDE), _fitted(mask != 0, THUMBNAIL_SIDE)
    # Within a margin, a mask of the whole photo has an outline too.
    framed = np.pad(image, [(1, 1), (1, 1), (0, 0)]), np.pad(inside, 1)
    shown = _outlined(*framed, TRUE_OUTLINE if is_truth else OUTLINE, THUMBNAIL_LINE)[1:-1, 1:-1]
    if ignored is not None:
        stripes = np.indices(inside.shape).sum(0) // THUMBNAIL_LINE % 4 == 0
        shown[_fitted(ignored != 0, THUMBNAIL_SIDE) & stripes] = STRIPES
    return Image.fromarray(shown)


def _fitted(pixels: np.ndarray, longest_side: int) -> np.ndarray:
    """An image, or a bool mask, at another size."""
    height, width = (max(1, round(n * (longest_side / max(pixels.shape[:2])))) for n in pixels.shape[:2])
    if pixels.dtype == bool:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST))
    return np.asarray(Image.fromarray(pixels).resize((width, height), reducing_gap=2))


def _outlined(image: np.ndarray, inside: np.ndarray, colour: np.ndarray, width: int) -> np.ndarray:
    core = inside
    for _ in range(width):
        wide = np.pad(core, 1, mode="edge")
        core = core & wide[2:, 1:-1] & wide[:-2, 1:-1] & wide[1:-1, 2:] & wide[1:-1, :-2]
    shown = np.where(inside[..., None], image, image // 2)
    shown[inside & ~core] = colour
    return shown
