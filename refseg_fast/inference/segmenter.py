"""`refseg_fast.load(path).predict(image, texts)`."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data.image_files import ImageSource, read_image
from refseg_fast.data.images import Placement, place, square_image
from refseg_fast.graphs import wants_graphs
from refseg_fast.inference.logits import coarse_logits, explained_logits
from refseg_fast.inference.protocols import original_logits, standard_mask
from refseg_fast.inference.replay import RepeatedLogits, padded_count
from refseg_fast.models import Expressions
from refseg_fast.models.registry import ModelChoice
from refseg_fast.text.tokenizer import Phrase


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


class Segmenter:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.tokenizer = checkpoint, checkpoint.tokenizer
        self.model = checkpoint.model.place(device).eval()
        self._repeated = RepeatedLogits(self.model) if wants_graphs(self.model, device) else None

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
        if (
            self._repeated is None
            or self._repeated.model is not self.model
            or self.model.device.type != "cuda"
        ):
            placement, square, expressions = self._inputs(image, phrases)
            return Prediction(phrases, coarse_logits(self.model, square, expressions).cpu(), placement)
        fillers = [phrases[0]] * (padded_count(len(phrases)) - len(phrases))
        placement, square, expressions = self._inputs(image, [*phrases, *fillers], full_width=True)
        return Prediction(phrases, self._repeated(square, expressions)[: len(phrases)], placement)

    def explain(self, image: np.ndarray, phrase: Phrase) -> tuple[Prediction, Any]:
        """One phrase's mask, and the model's attention maps, or None if it has none."""
        placement, square, expressions = self._inputs(image, [phrase])
        logits = explained_logits(self.model, square, expressions)
        return Prediction([phrase], logits.mask[:, 0].float().cpu(), placement), logits.attention

    def _inputs(
        self, image: np.ndarray, phrases: Sequence[Phrase], full_width: bool = False
    ) -> tuple[Placement, Tensor, Expressions]:
        placement = place(image.shape[:2], self.model.config.image_size)
        square = square_image(image, placement).permute(2, 0, 1)[None]
        tokens = self.tokenizer.encode([phrase.sentence for phrase in phrases], full_width=full_width)
        return placement, square, tokens.on_images([0] * len(phrases))


def load(
    path: str | Path, device: str | torch.device = "auto", *, model: ModelChoice | None = None
) -> Segmenter:
    """Opens a run folder, or its model.safetensors alone. By default it runs on the GPU, if there is one.

    A model of your own needs its class as `model`: nothing that the file names is imported.
    """
    return Segmenter(load_checkpoint(path, model), devices.pick_device(device))
