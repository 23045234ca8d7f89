import numpy as np
from PIL import Image

# Cyan, which photos seldom hold.
OUTLINE = np.array([0, 230, 255], np.uint8)
LONGEST_SIDE = 1600


def overlay(image: np.ndarray, mask: np.ndarray, longest_side: int = LONGEST_SIDE) -> Image.Image:
    """The mask outlined and the rest dimmed. The object keeps its colours, which phrases name."""
    if (shrink := longest_side / max(mask.shape)) < 1:
        size = (max(1, round(mask.shape[1] * shrink)), max(1, round(mask.shape[0] * shrink)))
        image = np.asarray(Image.fromarray(image).resize(size, reducing_gap=2))
        mask = np.asarray(Image.fromarray(mask != 0).resize(size, Image.Resampling.NEAREST))
    inside = core = mask != 0
    for _ in range(max(1, max(mask.shape) // 250)):
        wide = np.pad(core, 1, mode="edge")
        core = core & wide[2:, 1:-1] & wide[:-2, 1:-1] & wide[1:-1, 2:] & wide[1:-1, :-2]
    shown = np.where(inside[..., None], image, image // 2)
    shown[inside & ~core] = OUTLINE
    return Image.fromarray(shown)
