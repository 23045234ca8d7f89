"""`refseg_fast.load(path).predict(image, texts)`."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.checkpoints import STARTER, Checkpoint, load_checkpoint
from refseg_fast.data.views import as_batch
from refseg_fast.errors import InputError
from refseg_fast.graphs import wants_graphs
from refseg_fast.inference.base_segmenter import BaseSegmenter, EncodedImage
from refseg_fast.inference.base_segmenter import PhraseWarning as PhraseWarning
from refseg_fast.inference.export_folder import is_export, load_export
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.logits import coarse_logits, explained_logits, image_features, logits_from
from refseg_fast.inference.prediction import Prediction
from refseg_fast.inference.replay import RepeatedLogits, padded_count
from refseg_fast.models import Expressions, SegmentationModel
from refseg_fast.models.registry import MODELS, ModelChoice
from refseg_fast.text.tokenizer import Phrase

# On smaller images, bfloat16's casts take longer than its products save.
LEAST_SIDE_FOR_BFLOAT16 = 128


class Segmenter(BaseSegmenter):
    """A trained model with its tokenizer, which `refseg_fast.load` returns.

    `model` is the torch module, and `precision` names the dtype that it computes in.
    """

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str = "auto") -> None:
        self.checkpoint, self.tokenizer = checkpoint, checkpoint.tokenizer
        checkpoint.model.place(device).eval()
        self._use(precision)

    @property
    def model(self) -> SegmentationModel:
        """The torch module, in eval mode. It may be replaced, as by a compiled or an adapted one."""
        return self.checkpoint.model

    @model.setter
    def model(self, model: SegmentationModel) -> None:
        self.checkpoint = dataclasses.replace(self.checkpoint, model=model)

    def _use(self, precision: str) -> None:
        config, device = self.model.config, self.model.device
        if devices.checked_precision(precision) == "auto":
            # Half precision is the default only where its effect on the scores has been measured.
            is_measured = device.type == "cpu" and config.model in MODELS
            pays = is_measured and config.image_size >= LEAST_SIDE_FOR_BFLOAT16
            precision = devices.fastest_precision(device) if pays else "float32"
        self.precision = precision
        self._repeated = RepeatedLogits(self.model, precision) if wants_graphs(self.model, device) else None

    def with_precision(self, precision: str) -> "Segmenter":
        """The same model in "float32", "bfloat16" or "float16". This segmenter stays as it is."""
        other = copy.copy(self)
        other._use(precision)
        return other

    def segment(self, image: np.ndarray, phrases: Sequence[Phrase]) -> Prediction:
        repeated = self._repeated
        if repeated is None or repeated.model is not self.model or self.model.device.type != "cuda":
            placed, square, expressions = self._inputs(image, phrases)
            logits = coarse_logits(self.model, square, expressions, precision=self.precision)
        else:
            fillers = [phrases[0]] * (padded_count(len(phrases)) - len(phrases))
            placed, square, expressions = self._inputs(image, [*phrases, *fillers], full_width=True)
            logits = repeated(square, expressions)
        return self._prediction(placed, phrases, logits[: len(phrases)].cpu())

    def explain(self, image: np.ndarray, phrase: Phrase) -> tuple[Prediction, Any]:
        """One phrase's mask, and the model's attention maps, or None if it has none, in float32."""
        placed, square, expressions = self._inputs(image, [phrase])
        logits = explained_logits(self.model, square, expressions)
        return self._prediction(placed, [phrase], logits.mask[:, 0].float().cpu()), logits.attention

    def _inputs(
        self, image: np.ndarray, phrases: Sequence[Phrase], full_width: bool = False
    ) -> tuple[EncodedImage, Tensor, Expressions]:
        placed, square = self._placed(image)
        return placed, as_batch([square]), self._expressions(phrases, full_width)

    def _features(self, square: Tensor) -> Any:
        return image_features(self.model, as_batch([square]), self.precision)

    def _logits(self, features: Any, phrases: Sequence[Phrase]) -> Tensor:
        return logits_from(self.model, features, self._expressions(phrases), precision=self.precision).cpu()

    def _expressions(self, phrases: Sequence[Phrase], full_width: bool = False) -> Expressions:
        tokens = self.tokenizer.encode([phrase.sentence for phrase in phrases], full_width=full_width)
        return tokens.on_images([0] * len(phrases))


def load(
    path: str | Path = STARTER,
    device: str | torch.device = "auto",
    *,
    model: ModelChoice | None = None,
    precision: str = "auto",
    engine: str = "auto",
) -> Segmenter | ExportedSegmenter:
    """Opens the starter model, a run folder, its model.safetensors alone, or an exported folder.

    Args:
        path: "starter", or one of those paths. The starter's first use downloads 900 MB of encoders.
        device: By default the GPU, if there is one. An export runs on the CPU.
        model: The class of a model of your own: nothing that a checkpoint names is imported.
        precision: float32, bfloat16 or float16. By default, the fastest that is known to keep the scores.
        engine: For an export, openvino or onnxruntime. By default, the first of them that is installed.

    Returns:
        A segmenter, whose `predict` takes a photo and phrases.

    Raises:
        InputError: The path holds no model, or a damaged one, or one from a later release.

    Examples:
        >>> segmenter = refseg_fast.load("runs/vlt-tiny", device="cpu")
        >>> segmenter.predict("photo.jpg", ["red circle", "square on the left"]).masks.shape
        (2, 128, 128)
    """
    if not is_export(path):
        if engine != "auto":
            raise InputError(f"--engine is for exported folders, and {path} is not one: leave it out")
        return Segmenter(load_checkpoint(path, model), devices.pick_device(device), precision)
    if model is not None:
        raise InputError(f"{path} is an export, which needs no class: leave out --model")
    if str(device) not in ("auto", "cpu"):
        raise InputError(f"{path} is an export, which runs on the CPU: for {device}, give the run folder")
    return ExportedSegmenter(load_export(path), precision, engine)
