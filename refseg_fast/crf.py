"""DenseCRF (Krähenbühl and Koltun 2011): moves the edges of masks onto the edges of their image."""

import math
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refseg_fast._native import bindings

# Far beyond any use, and far from overflowing float32.
_MAX_WEIGHT = 1e9


def refine(
    image: ArrayLike,
    logits: ArrayLike,
    *,
    steps: int = 5,
    smoothness_sigma: float = 3.0,
    smoothness_weight: float = 3.0,
    appearance_sigma: float = 20.0,
    color_sigma: float = 3.0,
    appearance_weight: float = 10.0,
) -> NDArray[np.float32]:
    """Refines the logits of all the masks of one image. The defaults are LSCM's settings.

    From z = `logits` and q = sigmoid(z), each step sets q = sigmoid(z + Σ weight·K(2q − 1)) over two
    symmetrically normalised Gaussian filters K: smoothness, on position, and appearance, on position and
    colour. The filters are built once per call, so pass an image's masks together; each gets the result it
    would get alone. A call runs on one thread and releases the GIL.

    Args:
        image: uint8 RGB, `[H,W,3]`.
        logits: floating point, `[E,H,W]`, positive for the object. An infinite logit pins its pixel.
        steps: mean-field steps.
        smoothness_sigma: reach of the smoothness filter, in pixels.
        smoothness_weight: its strength, in logits.
        appearance_sigma: reach of the appearance filter, in pixels.
        color_sigma: its reach in colour, in levels of 255.
        appearance_weight: its strength, in logits.

    Returns:
        The last step's logits, float32 `[E,H,W]`.

    Examples:
        >>> from refseg_fast import crf
        >>> crf.refine(np.zeros((48, 64, 3), np.uint8), np.ones((7, 48, 64), np.float32)).shape
        (7, 48, 64)
    """
    sigmas = {
        "smoothness_sigma": smoothness_sigma,
        "appearance_sigma": appearance_sigma,
        "color_sigma": color_sigma,
    }
    weights = {"smoothness_weight": smoothness_weight, "appearance_weight": appearance_weight}
    _check_settings(steps, sigmas, weights)
    image = _checked_image(image)
    logits = _checked_logits(logits, image.shape[:2])
    return bindings().refine_crf(image, logits, steps=steps, **sigmas, **weights)


def _check_settings(steps: int, sigmas: dict[str, float], weights: dict[str, float]) -> None:
    if not isinstance(steps, Integral) or not 0 <= steps < 2**31:
        raise ValueError(f"steps is {steps!r}: pass a whole number, 0 or more")
    for name, sigma in sigmas.items():
        if not 0 < sigma < math.inf:
            raise ValueError(f"{name} is {sigma}: pass a finite number above 0")
    for name, weight in weights.items():
        if not 0 <= weight <= _MAX_WEIGHT:
            raise ValueError(f"{name} is {weight}: pass a number from 0 to {_MAX_WEIGHT:g}")


def _checked_image(image: ArrayLike) -> NDArray[np.uint8]:
    image = np.asarray(image)
    if image.dtype != np.uint8:
        raise TypeError(f"image is {image.dtype}: pass uint8 colours from 0 to 255, not normalised")
    if image.ndim != 3 or image.shape[2] != 3:
        raise ValueError(f"image has shape {image.shape}: pass RGB with the channels last, [H,W,3]")
    return np.ascontiguousarray(image)


def _checked_logits(logits: ArrayLike, size: tuple[int, ...]) -> NDArray[np.float32]:
    logits = np.asarray(logits)
    if logits.dtype.kind != "f":
        raise TypeError(f"logits are {logits.dtype}: pass floating-point logits, not a mask")
    if logits.ndim != 3:
        raise ValueError(f"logits have shape {logits.shape}: pass [E,H,W], as logits[None] for one mask")
    if logits.shape[1:] != size:
        raise ValueError(f"logits are {logits.shape[1:]} but the image is {size}: resize one to the other")
    # What float32 cannot hold becomes infinite, which means the same.
    with np.errstate(over="ignore"):
        logits = np.require(logits, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
    broken = np.flatnonzero(np.isnan(logits.max(axis=(1, 2), initial=0)))
    if broken.size:
        raise ValueError(f"logits[{broken[0]}] holds NaN: check the model that made them")
    return logits
