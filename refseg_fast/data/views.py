"""The ways to lay an image in the model's square: as it is, or zoomed, shifted and mirrored."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import torch
from torch import Tensor

from refseg_fast.data.fingerprints import content_key, digest
from refseg_fast.data.images import Placement, place, square_image
from refseg_fast.data.records import Scene, Split

SMALLEST_ZOOM = 0.75
# Raise it whenever the same view of the same file would have other pixels.
VIEWS_VERSION = 1


class View(NamedTuple):
    zoom: float = 1
    shift: tuple[float, float] = (0.5, 0.5)
    mirror: bool = False

    def placement(self, original: tuple[int, ...], side: int) -> Placement:
        return place((original[0], original[1]), side, self.zoom, self.shift)

    def square(self, image: np.ndarray, side: int) -> Tensor:
        """uint8 `[S,S,3]`."""
        square = square_image(image, self.placement(image.shape, side))
        return square.flip(1) if self.mirror else square

    def name(self, split: Split, image: int) -> str:
        """The same in every dataset that has this image. The pixel key tells which way up it is read."""
        own = digest([[VIEWS_VERSION, PIL.__version__, int(split.pixel_keys[image]), self]])
        return f"{split.image_keys[image]}.{own}"


def random_view(seed: Sequence[int]) -> View:
    zoom, down, across, coin = np.random.default_rng(seed).random(4).tolist()
    return View(1 - zoom * (1 - SMALLEST_ZOOM), (down, across), coin < 0.5)


def fixed_view(split: Split, image: int, number: int) -> View:
    """The first is the image as it is, and every second one is mirrored. Runs of any seed share them."""
    if number == 0:
        return View()
    return random_view([int(split.image_keys[image]) % 2**64, number])._replace(mirror=number % 2 == 1)


class Frame(NamedTuple):
    """A view of an image whose features may be cached, so that its pixels may never be needed."""

    scene: Scene
    view: View
    side: int
    file_key: int
    name: str | None
    """Of its features in the store. None if they must not be stored."""
    square: Tensor | None = None

    def decoded(self) -> "Frame":
        if self.square is not None:
            return self
        square, file = self.pixels(), Path(self.scene.name)
        # The features of a file that was replaced during the run must not take the old file's name.
        was_replaced = file.is_file() and content_key(file.read_bytes()) != self.file_key
        return self._replace(square=square, name=None if was_replaced else self.name)

    def pixels(self) -> Tensor:
        """uint8 `[S,S,3]`."""
        return self.view.square(self.scene.image(), self.side) if self.square is None else self.square


def as_batch(squares: Sequence[Tensor]) -> Tensor:
    """uint8 `[I,3,S,S]`, channels last."""
    return torch.stack(list(squares)).permute(0, 3, 1, 2)
