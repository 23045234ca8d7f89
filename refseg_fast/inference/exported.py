"""What `load` makes of an exported folder."""

import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.errors import InputError
from refseg_fast.inference.base_segmenter import BaseSegmenter
from refseg_fast.inference.engines import ENGINES, Arrays, Graph, pick_engine
from refseg_fast.inference.export_folder import Export
from refseg_fast.inference.prediction import Prediction
from refseg_fast.text.tokenizer import Phrase


class ExportedPrediction(Prediction):
    """Its masks are resized without torch, whose threads would go on spinning beside the engine's."""

    def mask(self, index: int) -> np.ndarray:
        if self.edges:
            return super().mask(index)
        (height, width), side, rows, columns = self.placement
        wide = _with_rows(_with_rows(self.coarse[index].numpy().T, side)[columns], width).T
        return _with_rows(_with_rows(wide, side)[rows], height) > self._least_logit


def _with_rows(plane: np.ndarray, count: int) -> np.ndarray:
    """Resizes the first axis as `F.interpolate` does."""
    centres = ((np.arange(count) + 0.5) * len(plane) / count - 0.5).clip(0, len(plane) - 1)
    above = centres.astype(np.int64)
    resized = np.diff(plane, axis=0, append=plane[-1:])[above]
    resized *= (centres - above).astype(np.float32)[:, None]
    resized += plane[above]
    return resized


class ExportedSegmenter(BaseSegmenter):
    """What `refseg_fast.load` returns for an exported folder. It predicts as a `Segmenter` does.

    It runs on the CPU, one photo and one phrase at a time, as engines are far faster at fixed sizes.
    """

    checkpoint: Export
    prediction_class = ExportedPrediction

    def __init__(self, export: Export, precision: str = "auto", engine: str = "auto") -> None:
        self.checkpoint, self.tokenizer, self.engine = export, export.tokenizer, pick_engine(engine)
        possible = ENGINES[self.engine].precisions
        if devices.checked_precision(precision) == "auto":
            fastest = devices.fastest_precision(torch.device("cpu"))
            precision = fastest if export.allows_bfloat16 and fastest in possible else "float32"
        if precision not in possible:
            raise InputError(f"{self.engine} does not run in {precision}: choose {' or '.join(possible)}")
        self.precision, self._lock = precision, threading.Lock()

    def with_precision(self, precision: str) -> "ExportedSegmenter":
        return self if precision == self.precision else type(self)(self.checkpoint, precision, self.engine)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.checkpoint, self.precision, self.engine)

    @functools.cached_property
    def _stages(self) -> list[Graph]:
        sizes = {"I": 1, "E": 1, "T": self.tokenizer.max_words}
        graphs = (self.checkpoint.image_graph, self.checkpoint.expression_graph)
        return [ENGINES[self.engine].compile(graph, self.precision, sizes) for graph in graphs]

    def _features(self, square: Tensor) -> Arrays:
        with self._lock:
            # An engine writes its next results over these.
            return {
                name: part.copy() for name, part in self._stages[0]({"images": square.numpy()[None]}).items()
            }

    def _logits(self, features: Arrays, phrases: Sequence[Phrase]) -> Tensor:
        tokens = self.tokenizer.encode([phrase.sentence for phrase in phrases], full_width=True)
        return torch.from_numpy(self._of_rows(features, tokens.ids.numpy(), tokens.parents.numpy()))

    def logits(self, square: np.ndarray, tokens: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """From a uint8 square `[S,S,3]`, and rows `[E,T]` that are padded to the word limit, to `[E,h,w]`."""
        return self._of_rows(self._features(torch.from_numpy(square)), tokens, parents)

    def _of_rows(self, features: Arrays, tokens: np.ndarray, parents: np.ndarray) -> np.ndarray:
        shared = features | {"image_index": np.zeros(1, np.int64)}
        rows = zip(tokens[:, None], parents[:, None], strict=True)
        with self._lock:
            inputs = (shared | {"tokens": ids, "parents": tree} for ids, tree in rows)
            return np.stack([self._stages[1](each)["logits"][0].copy() for each in inputs])
