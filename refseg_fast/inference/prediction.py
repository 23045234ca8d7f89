"""What every segmenter does around its network: from a photo and texts to masks."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from refseg_fast.data.image_files import ImageSource, read_image
from refseg_fast.data.images import Placement
from refseg_fast.inference.protocols import original_logits, standard_mask
from refseg_fast.text.tokenizer import Phrase, Tokenizer


class PhraseWarning(UserWarning):
    """A phrase has words that the model does not know, or more words than it reads."""


@dataclass(frozen=True)
class Prediction:
    """The masks of E phrases. They are kept small, and expanded to the image's size on access."""

    phrases: Sequence[Phrase]
    coarse: Tensor
    placement: Placement

    def mask(self, index: int) -> np.ndarray:
        """bool `[H,W]` for one phrase, without expanding the others."""
        return standard_mask(self.coarse[index], self.placement).numpy()

    @functools.cached_property
    def masks(self) -> np.ndarray:
        """bool `[E,H,W]`."""
        return np.stack([self.mask(index) for index in range(len(self.phrases))])

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """float32 `[E,H,W]`."""
        return np.stack(
            [original_logits(logits, self.placement).sigmoid_().numpy() for logits in self.coarse]
        )


class BaseSegmenter:
    tokenizer: Tokenizer
    precision: str
    """The one in use, and so never "auto"."""

    def predict(self, image: ImageSource, texts: str | Sequence[str]) -> Prediction:
        """Segments what each text names, in a path, a file's bytes, a PIL image or a uint8 array.

        Unknown words and a cut to the word limit give a `PhraseWarning`, and are listed in `result.phrases`.
        """
        phrases = self.read(texts)
        for note in (note for phrase in phrases for note in phrase.notes):
            warnings.warn(note, PhraseWarning, stacklevel=2)
        return self.segment(read_image(image), phrases)

    def read(self, texts: str | Sequence[str]) -> list[Phrase]:
        """Parses phrases once, for `segment` to use on any number of images."""
        return self.tokenizer.read(texts)

    def segment(self, image: np.ndarray, phrases: Sequence[Phrase]) -> Prediction:
        """For a uint8 RGB array."""
        raise NotImplementedError

    def with_precision(self, precision: str) -> "BaseSegmenter":
        """The same model in another precision. This one stays as it is."""
        raise NotImplementedError
