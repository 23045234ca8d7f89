"""What every dataset gives: images, each with its objects' masks and the expressions that name them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refseg_fast.text.parsers import Sentence


class Expression(NamedTuple):
    id: str
    text: str
    sentence: Sentence
    object: int
    """Which of the scene's masks it names."""
    kind: str | None = None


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


@dataclass(kw_only=True)
class Split:
    """The scenes of one split. It holds a few flat arrays, so loading processes do not copy an index."""

    name: str
    dataset: str
    partition: str | None = None
    expression_counts: np.ndarray
    """Per image."""
    expression_objects: np.ndarray
    """Per expression, in the order of the images: its object, numbered through the whole split."""
    word_counts: np.ndarray
    """Per expression."""
    image_keys: np.ndarray
    """Per image: the same number for the same image in any dataset."""
    words: Sequence[str]
    """Every word that occurs, the most frequent first."""
    notes: Sequence[str] = ()
    """What was left out or is odd, for the user."""

    def scene(self, index: int) -> Scene:
        raise NotImplementedError

    @property
    def image_count(self) -> int:
        return len(self.expression_counts)

    @property
    def expression_count(self) -> int:
        return len(self.expression_objects)

    def report(self, max_words: int | None) -> str:
        parts = [f"{self.image_count:,} images, {self.expression_count:,} expressions", *self.notes]
        if max_words and (cut := int((self.word_counts > max_words).sum())):
            parts.append(f"{cut:,} expressions cut to {max_words} words")
        return f"{self.dataset} {self.name}: {'; '.join(parts)}"


def image_key(identity: str | bytes) -> int:
    content = identity.encode() if isinstance(identity, str) else identity
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
