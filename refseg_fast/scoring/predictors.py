"""Masks from whatever can be scored: a function, a segmenter, or a folder of files."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.data.images import Placement, place, square_image
from refseg_fast.data.mask_files import read_mask_file
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.errors import InputError
from refseg_fast.inference.prediction import Prediction
from refseg_fast.inference.protocols import VLT_THRESHOLD, protocol_masks
from refseg_fast.inference.segmenter import PhraseWarning

Predictor = Any
"""`predict(image, texts)`, an object with such a method, or a `MaskFolder`."""

# The CRF's widths are in pixels of LSCM's input.
LSCM_SIDE = 320


@runtime_checkable
class Exported(Protocol):
    """What scoring needs of a segmenter that runs in an engine, besides its `predict`."""

    engine: str
    checkpoint: Any

    def with_precision(self, precision: str) -> Any: ...


@dataclass
class MaskFolder:
    """One `<expression id>.png` for each expression."""

    path: Path

    def file(self, expression: Expression) -> Path:
        return self.path / f"{expression.id}.png"

    def require_all(self, split: Split) -> None:
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is not a folder: --masks names one with an <expression id>.png per expression"
            )
        files = (self.file(e) for index in range(split.image_count) for e in split.scene(index).expressions)
        if missing := [file.name for file in files if not file.is_file()]:
            raise InputError(
                f"{self.path} lacks {len(missing):,} of the {split.expression_count:,} masks of "
                f"{split.name}, such as {', '.join(missing[:3])}: each expression needs one"
            )


def function_of(predict: Predictor) -> Any:
    return getattr(predict, "predict", predict)


def without_phrase_warnings() -> AbstractContextManager[None]:
    """A dataset has thousands of phrases with a rare word."""
    return warnings.catch_warnings(action="ignore", category=PhraseWarning)


def masks_of(
    predict: Predictor, scene: Scene, expressions: Sequence[Expression], protocol: str
) -> Iterable[Tensor]:
    """bool `[H,W]` for each of these expressions on the scene's photo."""
    if isinstance(predict, MaskFolder):
        size = scene.mask(expressions[0].object).shape
        return (torch.from_numpy(read_mask_file(predict.file(e), size)) for e in expressions)
    image = scene.image()
    # The copy is for a function that changes its input.
    answer = function_of(predict)(image.copy(), [e.text for e in expressions])
    if isinstance(answer, Prediction):
        if protocol == "standard":
            return (torch.from_numpy(answer.mask(index)) for index in range(len(answer.phrases)))
        return _from_logits(answer.coarse, answer.placement, image, protocol)
    planes = _planes(answer, scene.name, (len(expressions), *image.shape[:2]))
    return (_as_mask(plane, scene.name, image, protocol) for plane in planes)


def _from_logits(coarse: Tensor, placement: Placement, image: np.ndarray, protocol: str) -> Iterator[Tensor]:
    square = square_image(image, placement).permute(2, 0, 1) if protocol == "lscm" else torch.empty(0)
    return protocol_masks(protocol, coarse, placement, square)


def _planes(answer: Any, photo: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    found = f"a {type(answer).__name__}"
    if isinstance(answer, np.ndarray | Tensor):
        found = f"the shape {list(answer.shape)}"
        if answer.shape == shape:
            return [_as_array(plane) for plane in answer]
    elif isinstance(answer, list | tuple):
        planes = [_as_array(plane) for plane in answer]
        found = f"{len(planes)} with the shapes {sorted({plane.shape for plane in planes})}"
        if [plane.shape for plane in planes] == [shape[1:]] * shape[0]:
            return planes
    raise InputError(
        f"for {photo}, the function returned {found}: it must return {list(shape)}, "
        "one mask for each phrase at the photo's own size"
    )


def _as_array(plane: Any) -> np.ndarray:
    if isinstance(plane, Tensor):
        # NumPy has no bfloat16.
        return (plane.float() if plane.is_floating_point() else plane).numpy(force=True)
    return np.asarray(plane)


def _as_mask(plane: np.ndarray, photo: str, image: np.ndarray, protocol: str) -> Tensor:
    """A mask is taken as it is, and probabilities go through the protocol."""
    if (
        plane.dtype == bool
        or not ((plane != 0) & (plane != 1)).any()
        or not ((plane != 0) & (plane != 255)).any()
    ):
        return torch.from_numpy(np.ascontiguousarray(plane != 0))
    if plane.dtype.kind != "f" or not 0 <= plane.min() <= plane.max() <= 1:
        raise InputError(
            f"for {photo}, the function returned values from {plane.min()} to {plane.max()}: "
            "return bool masks, or probabilities from 0 to 1, such as the sigmoid of logits"
        )
    probabilities = torch.from_numpy(np.array(plane, np.float32, order="C"))
    if protocol != "lscm":
        return probabilities > (VLT_THRESHOLD if protocol == "vlt" else 0.5)
    placement, square = place(image.shape[:2], LSCM_SIDE), torch.zeros(1, LSCM_SIDE, LSCM_SIDE)
    resized = F.interpolate(probabilities[None, None], placement.size, mode="bilinear", antialias=True)
    square[:, placement.rows, placement.columns] = resized[0]
    return next(_from_logits(square.logit(1e-6), placement, image, protocol))
