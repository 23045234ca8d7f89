"""What every segmenter does around its network: from a photo and texts to a `Prediction`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from refseg_fast.data.image_files import ImageSource, read_image
from refseg_fast.data.images import Placement, place, square_image
from refseg_fast.errors import InputError
from refseg_fast.inference.edges import Edges
from refseg_fast.inference.prediction import DEFAULT_THRESHOLD, Prediction, check_threshold
from refseg_fast.text.tokenizer import Phrase, Tokenizer


class PhraseWarning(UserWarning):
    """A phrase has words that the model does not know, or more words than it reads."""


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image with the model's work on it done. It stands for the image in that segmenter's `predict`."""

    image: np.ndarray = field(repr=False)
    placement: Placement
    edges: Edges | None = field(repr=False)
    features: Any = field(repr=False)
    segmenter: "BaseSegmenter" = field(repr=False)


class BaseSegmenter:
    checkpoint: Any
    tokenizer: Tokenizer
    precision: str
    """The one in use, and so never "auto"."""
    prediction_class = Prediction

    def predict(
        self,
        image: ImageSource | EncodedImage,
        texts: str | Sequence[str],
        threshold: float = DEFAULT_THRESHOLD,
    ) -> Prediction:
        """Segments what each text names.

        Unknown words and a cut to the word limit give a `PhraseWarning`, and are listed in `result.phrases`.

        Args:
            image: A path, an open file, a file's bytes, a PIL image, a uint8 array `[H,W,3]`, a tensor, or
                what `encode` returned. A tensor has its channels first or last, and is uint8 or from 0 to 1.
            texts: One phrase, or E of them.
            threshold: A pixel is in the mask if its probability is above this.

        Returns:
            The E masks at the image's own size, with their scores and boxes.

        Raises:
            InputError: The image cannot be read, or a phrase is blank or too long.

        Examples:
            >>> result = refseg_fast.load("runs/vlt-tiny").predict("photo.jpg", "red circle")
            >>> result.masks.shape, result.masks.dtype
            ((1, 128, 128), dtype('bool'))
        """
        check_threshold(threshold)
        phrases = self.read(texts)
        for note in (note for phrase in phrases for note in phrase.notes):
            warnings.warn(note, PhraseWarning, stacklevel=2)
        if isinstance(image, EncodedImage):
            return self.ask(image, phrases).with_threshold(threshold)
        return self.segment(read_image(image), phrases).with_threshold(threshold)

    def encode(self, image: ImageSource) -> EncodedImage:
        """Does the work on an image once, so that later phrases on it are quick.

        Encode it again if you change the model's weights.

        Examples:
            >>> segmenter = refseg_fast.load("runs/vlt-tiny")
            >>> photo = segmenter.encode("photo.jpg")
            >>> [segmenter.predict(photo, text).mask(0).shape for text in ("circle", "square")]
            [(128, 128), (128, 128)]
        """
        return self._encoded(read_image(image))

    def read(self, texts: str | Sequence[str]) -> list[Phrase]:
        """Parses phrases once, for `segment` or `ask` to use on any number of images."""
        return self.tokenizer.read(texts)

    def segment(self, image: np.ndarray, phrases: Sequence[Phrase]) -> Prediction:
        """For a uint8 RGB array."""
        return self.ask(self._encoded(image), phrases)

    def ask(self, encoded: EncodedImage, phrases: Sequence[Phrase]) -> Prediction:
        """For what `encode` returned."""
        if encoded.segmenter is not self:
            raise InputError("another segmenter encoded this image: encode it again with this one")
        return self._prediction(encoded, phrases, self._logits(encoded.features, phrases))

    def with_precision(self, precision: str) -> "BaseSegmenter":
        """The same model in another precision. This one stays as it is."""
        raise NotImplementedError

    @property
    def has_scores(self) -> bool:
        """Whether it was trained with phrases that name nothing."""
        return bool(self.checkpoint.training.get("absent_phrases"))

    def _placed(self, image: np.ndarray) -> tuple[EncodedImage, Tensor]:
        """The image without features, and its padded square `[S,S,3]`."""
        placement = place(image.shape[:2], self.checkpoint.image_size)
        edges = Edges(image) if self.checkpoint.follows_edges else None
        return EncodedImage(image, placement, edges, None, self), square_image(image, placement)

    def _encoded(self, image: np.ndarray) -> EncodedImage:
        placed, square = self._placed(image)
        return replace(placed, features=self._features(square))

    def _prediction(self, placed: EncodedImage, phrases: Sequence[Phrase], logits: Tensor) -> Prediction:
        return self.prediction_class(
            phrases, logits, placed.placement, placed.image, self.has_scores, placed.edges
        )

    def _features(self, square: Tensor) -> Any:
        raise NotImplementedError

    def _logits(self, features: Any, phrases: Sequence[Phrase]) -> Tensor:
        """`[E,h,w]` on the CPU."""
        raise NotImplementedError
