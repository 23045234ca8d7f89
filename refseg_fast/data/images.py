"""From an image's pixels to the model's padded square."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PADDING_GREY = 128


class Placement(NamedTuple):
    """Where an image of `original` height and width lies in the square."""

    original: tuple[int, int]
    side: int
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


def place(
    original: tuple[int, int], side: int, zoom: float = 1, shift: tuple[float, float] = (0.5, 0.5)
) -> Placement:
    """By default the image is centred, and as large as fits."""
    lengths = [max(1, round(length * side * zoom / max(original))) for length in original]
    starts = [int((side - length) * share) for length, share in zip(lengths, shift, strict=True)]
    rows, columns = (slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
    return Placement(original, side, rows, columns)


def _resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    # torch's uint8 resize is vectorised, and Pillow's is not.
    return F.interpolate(planes[None], size, mode="bilinear", antialias=True)[0]


def square_image(image: np.ndarray, placement: Placement) -> Tensor:
    """uint8 `[S,S,3]`."""
    square = np.full((placement.side, placement.side, 3), PADDING_GREY, np.uint8)
    resized = _resized(torch.from_numpy(image).permute(2, 0, 1), placement.size)
    square[placement.rows, placement.columns] = resized.permute(1, 2, 0).numpy()
    return torch.from_numpy(square)


def square_mask(mask: np.ndarray, placement: Placement) -> Tensor:
    """uint8 `[S,S]`: how much of each pixel the object covers, from 0 to 255."""
    square = np.zeros((placement.side, placement.side), np.uint8)
    if mask.flags.f_contiguous:  # As pycocotools gives it.
        resized = _resized(torch.from_numpy(mask.T * 255)[None], placement.size[::-1])[0].T
    else:
        resized = _resized(torch.from_numpy(mask * 255)[None], placement.size)[0]
    square[placement.rows, placement.columns] = resized.numpy()
    return torch.from_numpy(square)
