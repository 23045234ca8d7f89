"""What `load` makes of an exported folder."""

import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch

from refseg_fast import devices
from refseg_fast.data.images import place, square_image
from refseg_fast.errors import InputError
from refseg_fast.inference.engines import ENGINES, Arrays, Graph, pick_engine
from refseg_fast.inference.export_folder import Export
from refseg_fast.inference.prediction import BaseSegmenter, Prediction
from refseg_fast.text.tokenizer import Phrase


class ExportedPrediction(Prediction):
    """Its masks are resized without torch, whose threads would go on spinning beside the engine's."""

    def mask(self, index: int) -> np.ndarray:
        (height, width), side, rows, columns = self.placement
        wide = _with_rows(_with_rows(self.coarse[index].numpy().T, side)[columns], width).T
        return _with_rows(_with_rows(wide, side)[rows], height) > 0


def _with_rows(plane: np.ndarray, count: int) -> np.ndarray:
    """Resizes the first axis as `F.interpolate` does."""
    centres = ((np.arange(count) + 0.5) * len(plane) / count - 0.5).clip(0, len(plane) - 1)
    above = centres.astype(np.int64)
    resized = np.diff(plane, axis=0, append=plane[-1:])[above]
    resized *= (centres - above).astype(np.float32)[:, None]
    resized += plane[above]
    return resized


class ExportedSegmenter(BaseSegmenter):
    """Runs on the CPU, one photo and one phrase at a time: engines are far faster at fixed sizes."""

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

    def segment(self, image: np.ndarray, phrases: Sequence[Phrase]) -> Prediction:
        placement = place(image.shape[:2], self.checkpoint.image_size)
        tokens = self.tokenizer.encode([phrase.sentence for phrase in phrases], full_width=True)
        logits = self.logits(
            square_image(image, placement).numpy(), tokens.ids.numpy(), tokens.parents.numpy()
        )
        return ExportedPrediction(phrases, torch.from_numpy(logits), placement)

    def logits(self, square: np.ndarray, tokens: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """From a uint8 square `[S,S,3]`, and rows `[E,T]` that are padded to the word limit, to `[E,h,w]`."""
        with self._lock:
            image_stage, expression_stage = self._stages
            shared: Arrays = image_stage({"images": square[None]}) | {"image_index": np.zeros(1, np.int64)}
            rows = zip(tokens[:, None], parents[:, None], strict=True)
            inputs = (shared | {"tokens": ids, "parents": tree} for ids, tree in rows)
            return np.stack([expression_stage(each)["logits"][0].copy() for each in inputs])
