"""The one reader of images as people have them, for preparation, loading and prediction alike."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from refseg_fast.errors import InputError

# Told apart by content, not by the file's extension.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".ppm")
SENSOR_BITS = (8, 10, 12, 14, 16)

ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | Tensor
Size = tuple[int, int]

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses twice as many pixels as it warns of. That refusal is our limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module=r"PIL\.")
# Damaged tags do not matter, as only the orientation is read.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


def read_image(source: ImageSource, *, upright: bool = True) -> np.ndarray:
    """uint8 RGB `[H,W,3]`. With `upright`, the image is turned as its EXIF tag says, as viewers do."""
    with opened_image(source) as image:
        return _rgb(decoded(image, upright=upright))


def read_preview(path: Path, *, upright: bool) -> tuple[np.ndarray, Size]:
    """As `read_image`, with the full size. A JPEG comes at an eighth, which finds damage in far less time."""
    with opened_image(path) as image:
        width, height = image.size
        is_reduced = image.draft(None, (1, 1)) is not None
        pixels = _rgb(decoded(image, upright=upright))
        if not is_reduced:
            return pixels, pixels.shape[:2]
        return pixels, (width, height) if upright and _orientation(image) >= 5 else (height, width)


@contextlib.contextmanager
def opened_image(source: ImageSource) -> Iterator[Image.Image]:
    """Opens an image, and explains whatever goes wrong while it is decoded."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "the image"
    try:
        with contextlib.ExitStack() as stack:
            yield _open(source, stack)
    except FileNotFoundError:
        raise InputError(f"{name} is missing") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {max_pixels() // 10**6} megapixels: scale it down") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of {', '.join(FORMATS)}: convert it") from None
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    except Exception as error:  # Pillow's decoders raise every kind.
        cause = str(error) or type(error).__name__
        raise InputError(f"{name} cannot be read ({cause}): replace it") from error


def is_named_as_image(path: str | Path) -> bool:
    return Image.registered_extensions().get(Path(path).suffix.lower()) in FORMATS


def max_pixels() -> int:
    return 2 * (Image.MAX_IMAGE_PIXELS or 2**30)


def decoded(image: Image.Image, *, upright: bool = True) -> Image.Image:
    """The loaded pixels of an opened image, in their own mode."""
    layouts = [str(tile[3]) for tile in getattr(image, "tile", ())]
    has_deep_colour = len(image.getbands()) > 1 and re.search(r";16[BLN]|, 65535\)", "".join(layouts))
    image.load()
    if 0 in image.size:
        raise InputError("has no pixels")
    # Of 16-bit colour, Pillow keeps the upper byte alone.
    if has_deep_colour and np.asarray(image)[..., :3].max() < 16:
        raise InputError("has 16-bit colours that end below 4,096: save it with 8 bits, or stretch them")
    turn = _TURNS.get(_orientation(image)) if upright else None
    return image if turn is None else image.transpose(turn)


def _open(source: Any, stack: contextlib.ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        # Given a path, Pillow maps a greyscale TIFF into memory, and garbles it if it is turned.
        source = stack.enter_context(Path(source).expanduser().open("rb"))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if hasattr(source, "read"):
        return stack.enter_context(Image.open(source, formats=FORMATS))
    array = _tensor_pixels(source) if isinstance(source, Tensor) else np.asarray(source)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"array must be uint8 [H,W,3], [H,W,4] or [H,W], not {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(array)


def _tensor_pixels(tensor: Tensor) -> np.ndarray:
    """Channels may come first, as torchvision has them, and floats run from 0 to 1."""
    pixels = tensor.detach()[0] if tensor.dim() == 4 and len(tensor) == 1 else tensor.detach()
    if pixels.dim() == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.is_floating_point():
        # Resizing overshoots a little.
        if not ((pixels >= -0.2) & (pixels <= 1.2)).all():
            raise InputError("is a float tensor outside 0 to 1: undo its normalisation, or make it uint8")
        pixels = (pixels.float().clamp(0, 1) * 255).round().to(torch.uint8)
    return pixels.numpy(force=True)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows an image with damaged tags as it is stored.
        return 1
    return orientation if orientation in _TURNS else 1


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise InputError("is floating-point, and so has no fixed white: convert it to 8 or 16 bits")
    if image.mode.startswith("I"):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """White is the end of the smallest usual range that holds the values. Pillow would clip them."""
    least, most = int(values.min()), int(values.max())
    if least < 0 or most >= 2 ** SENSOR_BITS[-1]:
        raise InputError(f"has values from {least:,} to {most:,}: scale them to unsigned 8 or 16 bits")
    bits = next(bits for bits in SENSOR_BITS if most < 2**bits)
    return (values >> (bits - 8)).astype(np.uint8)
