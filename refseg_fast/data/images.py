"""From an image as people have it to the model's padded square."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from refseg_fast.errors import InputError

# Told apart by content, not by the file's extension.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM")
PADDING_GREY = 128

ImageSource = str | Path | Image.Image | np.ndarray

# Pillow refuses twice as many pixels as it warns of. That refusal is our limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module=r"PIL\.")


@contextlib.contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    """Opens a file, and explains whatever goes wrong while it is decoded."""
    try:
        # Given a path, Pillow maps a greyscale TIFF into memory, and garbles it if it is turned.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise InputError(f"{path} has more than {limit} megapixels: scale it down") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an image in one of {', '.join(FORMATS)}: convert it") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}): replace it") from error


def read_image(source: ImageSource, *, upright: bool = True) -> np.ndarray:
    """uint8 RGB `[H,W,3]`. With `upright`, the image is turned as its EXIF tag says, as viewers do."""
    if isinstance(source, str | Path):
        with opened_image(Path(source)) as image:
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            return _rgb(image)
    if isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source) if upright else source
    else:
        array = np.asarray(source)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise InputError(
                "an image array must be uint8 [H,W,3], [H,W,4] or [H,W], "
                f"not {array.dtype} {list(array.shape)}"
            )
        image = Image.fromarray(array)
    if 0 in image.size:
        raise InputError("the image has no pixels")
    return _rgb(image)


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise InputError("a floating-point image has no fixed white: convert it to 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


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
