"""`refseg_fast.load(path).predict(image, texts)`."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data.images import ImageSource, Placement, place, read_image, square_image
from refseg_fast.data.parsers import clean_text, parse
from refseg_fast.data.records import Sentence
from refseg_fast.errors import InputError
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.inference.protocols import original_logits, standard_mask
from refseg_fast.models import Expressions


class PhraseWarning(UserWarning):
    """A phrase has words that the model does not know, or more words than it reads."""


@dataclass(frozen=True)
class Phrase:
    text: str
    sentence: Sentence
    unknown_words: list[str]
    cut_words: list[str]
    """Those past the model's word limit."""

    @property
    def notes(self) -> list[str]:
        cut = [f'"{self.text}" is cut to its first {len(self.sentence.words) - len(self.cut_words)} words']
        unknown = [f'"{self.text}" has words that the model does not know: {", ".join(self.unknown_words)}']
        return unknown * bool(self.unknown_words) + cut * bool(self.cut_words)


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


class Segmenter:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.model = checkpoint.model.to(device).eval()

    def predict(self, image: ImageSource, texts: str | Sequence[str]) -> Prediction:
        """Segments what each text names, in a path, a PIL image or a uint8 array.

        Unknown words and a cut to the word limit give a `PhraseWarning`, and are listed in `result.phrases`.
        """
        phrases = self.read(texts)
        for note in (note for phrase in phrases for note in phrase.notes):
            warnings.warn(note, PhraseWarning, stacklevel=2)
        return self.segment(read_image(image), phrases)

    def read(self, texts: str | Sequence[str]) -> list[Phrase]:
        """Parses phrases once, for `segment` to use on any number of images."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise InputError("texts must be a string, or a list of one or more strings")
        cleaned = [clean_text(text) for text in texts]
        if "" in cleaned:
            raise InputError(f"phrase {cleaned.index('') + 1} is blank: say what to segment")
        limit, known = self.model.config.text.max_words, self.checkpoint.vocabulary.index
        return [
            Phrase(
                text, s, [w for w in dict.fromkeys(s.words[:limit]) if w not in known], list(s.words[limit:])
            )
            for text, s in zip(texts, parse(self.checkpoint.parser, cleaned), strict=True)
        ]

    def segment(
        self, image: np.ndarray, phrases: Sequence[Phrase], seen: dict[str, Tensor] | None = None
    ) -> Prediction:
        """For a uint8 RGB array. `seen` takes the attention maps of a single phrase."""
        config = self.model.config
        placement = place(image.shape[:2], config.image_size)
        tokens, parents = self.checkpoint.vocabulary.encode(
            [p.sentence for p in phrases], config.text.max_words
        )
        expressions = Expressions(tokens, parents, tokens.new_zeros(len(phrases)))
        square = square_image(image, placement).permute(2, 0, 1)[None]
        return Prediction(phrases, coarse_logits(self.model, square, expressions, seen=seen).cpu(), placement)


def load(path: str | Path, device: str | torch.device = "auto") -> Segmenter:
    """Opens a run folder, or its model.safetensors alone. By default it runs on the GPU, if there is one."""
    return Segmenter(load_checkpoint(path), devices.pick_device(device))
