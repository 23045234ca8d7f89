"""What a segmenter answers: masks, scores and boxes, and pictures of them."""

import functools
import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from torch import Tensor

from refseg_fast.data.image_files import is_named_as_image
from refseg_fast.data.images import Placement
from refseg_fast.errors import InputError
from refseg_fast.files import write_png
from refseg_fast.inference.edges import Edges
from refseg_fast.inference.protocols import original_logits, peak_logits
from refseg_fast.pictures import overlay as pictures
from refseg_fast.pictures.figures import figure, show
from refseg_fast.settings import user_path
from refseg_fast.text.parsers import clean_text
from refseg_fast.text.tokenizer import Phrase

DEFAULT_THRESHOLD = 0.5
PICTURE_COLUMNS, MOST_PICTURED = 3, 12


@dataclass(frozen=True, repr=False)
class Prediction:
    """The masks of E phrases on one image. They are kept small, and expanded to the image's size on access.

    In a notebook, it shows as a picture.

    Examples:
        >>> result = refseg_fast.load("runs/vlt-tiny").predict("photo.jpg", ["circle", "square"])
        >>> result.boxes.shape, result.cutout(1).mode
        ((2, 4), 'RGBA')
        >>> len(result.with_threshold(0.7).save("predictions"))
        2
    """

    phrases: Sequence[Phrase]
    """Each has its `text`, and the `unknown_words` and `cut_words` that the model missed."""
    coarse: Tensor
    placement: Placement
    image: np.ndarray
    """uint8 RGB `[H,W,3]`, the right way up."""
    has_scores: bool = False
    edges: Edges | None = None
    threshold: float = DEFAULT_THRESHOLD
    """A pixel is in the mask if its probability is above this."""

    def __post_init__(self) -> None:
        check_threshold(self.threshold)

    def with_threshold(self, threshold: float) -> Self:
        """The same answer, with larger masks below 0.5 and smaller ones above. The model does not run."""
        return replace(self, threshold=threshold)

    def logits(self, index: int) -> Tensor:
        """float32 `[H,W]` for one phrase. Their sigmoid is the probability."""
        return original_logits(self.coarse[index], self.placement, self.edges)

    def mask(self, index: int) -> np.ndarray:
        """bool `[H,W]` for one phrase, without expanding the others."""
        return self.logits(index).numpy() > self._least_logit

    @property
    def _least_logit(self) -> float:
        return float(np.log(self.threshold / (1 - self.threshold)))

    @functools.cached_property
    def masks(self) -> np.ndarray:
        """bool `[E,H,W]`, at the image's own size."""
        return np.stack([self.mask(index) for index in range(len(self.phrases))])

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """float32 `[E,H,W]`: how likely each pixel is to belong to each phrase's object."""
        return np.stack([self.logits(index).sigmoid_().numpy() for index in range(len(self.phrases))])

    @functools.cached_property
    def scores(self) -> np.ndarray | None:
        """float64 `[E]`: how likely it is that each phrase names something in the image.

        At or below the threshold, the mask is empty. None if the model was trained without absent phrases,
        as it then finds something for any phrase.
        """
        return (
            peak_logits(self.coarse, self.placement).double().sigmoid().numpy() if self.has_scores else None
        )

    @functools.cached_property
    def boxes(self) -> np.ndarray:
        """int64 `[E,4]`: left, top, right and bottom, as `PIL.Image.crop` takes them. 0 for an empty mask."""
        return np.array([box_of(self.mask(index)) for index in range(len(self.phrases))], np.int64)

    def overlay(self, index: int = 0) -> Image.Image:
        """The image with one phrase's mask outlined and the rest dimmed, at most 1,600 pixels long."""
        return pictures.overlay(self.image, self.mask(index))

    def cutout(self, index: int = 0) -> Image.Image:
        """RGBA at the image's size, transparent outside one phrase's mask."""
        return pictures.cutout(self.image, self.mask(index))

    def save(self, folder: str | Path, *, overlays: bool = True, cutouts: bool = False) -> list[Path]:
        """Writes each phrase's pictures as the predict command does, and returns the masks' paths.

        Names end in a digest of the image and the mask, so a file is replaced only by the same picture.
        """
        out = user_path(folder, "the folder")
        if is_named_as_image(out) and not out.is_dir():
            raise InputError(f"save takes a folder, not {out.name}: for one picture, use overlay().save(...)")
        pixels, paths = hashlib.sha256(self.image.tobytes()).digest(), []
        for index, phrase in enumerate(self.phrases):
            mask = self.mask(index)
            stem = file_stem("", phrase, pixels + mask.tobytes())
            paths.append(write_pictures(out, stem, self.image, mask, overlay=overlays, cutout=cutouts))
        return paths

    def caption(self, index: int) -> str:
        """One phrase, with its score if there is one."""
        text = self.phrases[index].text
        return text if self.scores is None else f"{text} ({self.scores[index]:.2f})"

    def __repr__(self) -> str:
        (height, width), captions = self.placement.original, [*map(self.caption, range(len(self.phrases)))]
        scores = "" if self.has_scores else ", no scores: the model was trained without absent phrases"
        return f"<Prediction on {width}×{height}: {captions}{scores}>"

    def _repr_png_(self) -> bytes:
        count, (height, width) = min(len(self.phrases), MOST_PICTURED), self.placement.original
        rows, columns = -(-count // PICTURE_COLUMNS), min(count, PICTURE_COLUMNS)
        encoded = io.BytesIO()
        with figure(encoded, 3 * columns, (3 * min(height / width, 1.4) + 0.5) * rows, dpi=100) as sheet:
            for index in range(count):
                picture = pictures.thumbnail(self.image, self.mask(index), None)
                show(sheet.add_subplot(rows, columns, index + 1), picture, self.caption(index))
            if count < len(self.phrases):
                sheet.suptitle(f"The first {count} of {len(self.phrases):,} phrases")
        return encoded.getvalue()


def check_threshold(threshold: float) -> None:
    if not (isinstance(threshold, float | np.floating) and 0 < threshold < 1):
        raise InputError(f"the threshold is a probability: give a number between 0 and 1, not {threshold!r}")


def box_of(mask: np.ndarray) -> list[int]:
    rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
    return [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if rows else [0, 0, 0, 0]


def write_pictures(
    out: Path, stem: str, image: np.ndarray, mask: np.ndarray, *, overlay: bool, cutout: bool
) -> Path:
    """Returns the mask's path."""
    out.mkdir(parents=True, exist_ok=True)
    write_png(out / f"{stem}.mask.png", Image.fromarray(mask.astype(np.uint8) * 255))
    if overlay:
        write_png(out / f"{stem}.overlay.png", pictures.overlay(image, mask))
    if cutout:
        write_png(out / f"{stem}.cutout.png", pictures.cutout(image, mask))
    return out / f"{stem}.mask.png"


def file_stem(image_name: str, phrase: Phrase, origin: bytes) -> str:
    """Readable, short and free of path syntax. The digest keeps apart what differs in `origin` or phrase."""
    text = clean_text(phrase.text)
    digest = hashlib.sha256(origin + b"\0" + text.encode()).hexdigest()[:8]
    parts = (
        "-".join(re.findall(r"\w+", part)).encode()[:80].decode(errors="ignore")
        for part in (image_name, text)
    )
    return ".".join(filter(None, [*parts, digest]))
