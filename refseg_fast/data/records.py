"""What every dataset gives: images, each with its objects' masks and the expressions that name them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refseg_fast.data.division import Division
from refseg_fast.terminal import numbered
from refseg_fast.text.parsers import Sentence


class Expression(NamedTuple):
    id: str
    text: str
    sentence: Sentence
    object: int
    """Which of the scene's masks it names."""
    kind: str | None = None
    no_target: bool = False
    """It names nothing in the image, so its object's mask is empty on purpose."""
    made: bool = False
    """It was made from the annotations, and no person wrote it."""
    columns: Mapping[str, str] = {}
    """What scores can be grouped by: "category", where that is known, and a table's extra columns."""


class Scene:
    """One image. Its pixels and masks are decoded when they are asked for."""

    name: str
    expressions: Sequence[Expression]

    def image(self) -> np.ndarray:
        """uint8 `[H,W,3]`."""
        raise NotImplementedError

    def mask(self, object: int) -> np.ndarray:
        """uint8 `[H,W]`, 1 on the object."""
        raise NotImplementedError

    def ignore(self, object: int) -> np.ndarray | None:
        """uint8 `[H,W]`, 1 where neither the loss nor the scores count a pixel, whatever `mask` has there."""
        return None


@dataclass(kw_only=True)
class Split:
    """The scenes of one split. It holds a few flat arrays, so loading processes do not copy an index."""

    name: str
    dataset: str
    partition: str | None = None
    division: Division | None = None
    """How it was taken from a dataset without splits. None where the dataset has its own."""
    fingerprint: str
    """Changes with the images, masks and phrases and their order, and with nothing else."""
    expression_counts: np.ndarray
    """Per image."""
    expression_objects: np.ndarray
    """Per expression, in the order of the images: its object, numbered through the whole split."""
    word_counts: np.ndarray
    """Per expression."""
    image_keys: np.ndarray
    """Per image: the same number for the same file in any dataset."""
    pixel_keys: np.ndarray
    """Per image: the same number for copies with other tags, or in another lossless format."""
    words: Sequence[str]
    """Every word that occurs, the most frequent first."""
    mirrored_words: Sequence[str] = ()
    """Those that only mirroring makes."""
    notes: Sequence[str] = ()
    """What was left out or is odd, for the user."""
    ignores_pixels: bool = False
    """Whether any object has ignored pixels. On a GPU every batch then carries them, to keep shapes few."""
    has_absent_phrases: bool = False
    """Whether any expression names nothing."""

    def scene(self, index: int) -> Scene:
        raise NotImplementedError

    @property
    def image_count(self) -> int:
        return len(self.expression_counts)

    @property
    def expression_count(self) -> int:
        return len(self.expression_objects)

    @property
    def known_by(self) -> np.ndarray:
        """What a checkpoint stores of the images that it was trained on."""
        return np.union1d(self.image_keys, self.pixel_keys)

    def among(self, known: np.ndarray) -> np.ndarray:
        """Whether each image is among those of another split's `known_by`."""
        return np.isin(self.image_keys, known) | np.isin(self.pixel_keys, known)

    def count_among(self, known: np.ndarray) -> int:
        return int(self.among(known).sum())

    def report(self, max_words: int | None) -> str:
        images = numbered(self.image_count, "image[|s]")
        parts = [f"{images}, {numbered(self.expression_count, 'expression[|s]')}", *self.notes]
        if max_words and (cut := int((self.word_counts > max_words).sum())):
            parts.append(f"{numbered(cut, 'expression[|s]')} cut to {max_words} words")
        return f"{self.dataset} {self.name}: {'; '.join(parts)}"
