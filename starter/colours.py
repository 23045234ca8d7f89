"""The colour that a person would name, for objects that have one."""

import numpy as np
from PIL import Image

# Where each name's hues end, in degrees.
HUES = {
    15: "red",
    38: "orange",
    68: "yellow",
    170: "green",
    255: "blue",
    295: "purple",
    342: "pink",
    360: "red",
}
COLOURS = ("black", "white", "gray", "brown", *dict.fromkeys(HUES.values()))


def colour_map(image: np.ndarray) -> np.ndarray:
    """Each pixel's place in `COLOURS`."""
    hue, saturation, value = np.asarray(Image.fromarray(image).convert("HSV")).transpose(2, 0, 1) / 255
    by_hue = np.array([COLOURS.index(name) for name in HUES.values()])[np.searchsorted(list(HUES), hue * 360)]
    rules = {
        "black": (value < 0.2) | ((value < 0.28) & (saturation < 0.4)),
        "white": (saturation < 0.16) & (value > 0.66),
        "gray": saturation < 0.22,
        "brown": (hue > 12 / 360) & (hue < 50 / 360) & ((value < 0.65) | (saturation < 0.55)),
    }
    return np.select(list(rules.values()), [COLOURS.index(name) for name in rules], by_hue)


def colour_shares(colours: np.ndarray, mask: np.ndarray, *, torso: bool) -> dict[str, float]:
    """Of the mask's pixels. A person is known by the colour of their top."""
    rows, columns = np.nonzero(mask)
    if torso:
        height = (rows - rows.min()) / (np.ptp(rows) + 1)
        on_torso = (height > 0.2) & (height < 0.6)
        rows, columns = rows[on_torso], columns[on_torso]
    counts = np.bincount(colours[rows, columns], minlength=len(COLOURS))
    return dict(zip(COLOURS, (counts / max(len(rows), 1)).tolist(), strict=True))
