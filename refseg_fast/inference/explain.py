"""What a model attended to, after VLT's Figure 9 and LSCM's Figure 5."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from refseg_fast.errors import InputError
from refseg_fast.inference.prediction import Prediction
from refseg_fast.inference.protocols import original_logits
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models.lscm.level import LSCMAttention
from refseg_fast.models.vlt.model import VLTAttention
from refseg_fast.pictures.figures import Destination, figure, show
from refseg_fast.pictures.overlay import overlay
from refseg_fast.terminal import printable
from refseg_fast.text.tokenizer import Phrase

PANEL_PIXELS = 640
WORDS_PER_ROW = 5


def draw_explanation(
    path: Destination,
    segmenter: Segmenter,
    image: np.ndarray,
    phrase: Phrase,
    point: Sequence[int] | None = None,
) -> None:
    prediction, attention = segmenter.explain(image, phrase)
    tokens = segmenter.tokenizer.encode([phrase.sentence])
    words = [printable(phrase.sentence.text[start:end]) for start, end in tokens.spans[0].tolist()]
    if isinstance(attention, LSCMAttention):
        _draw_lscm(path, _Panels(image, prediction), attention, words, tokens.parents[0].tolist())
    elif isinstance(attention, VLTAttention):
        _draw_vlt(path, _Panels(image, prediction), attention, words, point)
    else:
        raise InputError("this model has no attention maps to draw: leave out --explain")


class _Panels:
    """Draws over a copy of the image that is no larger than a panel needs."""

    def __init__(self, image: np.ndarray, prediction: Prediction) -> None:
        self.picture = Image.fromarray(image)
        self.picture.thumbnail((PANEL_PIXELS, PANEL_PIXELS))
        self.prediction, self.original = prediction, prediction.placement.original
        self.placement = prediction.placement._replace(original=self.picture.size[::-1])
        self.logits = original_logits(prediction.coarse[0], self.placement).numpy()
        self.height = 2.2 * min(self.picture.height / self.picture.width, 1.4) + 0.45

    def mask(self, axes: Any) -> None:
        show(axes, overlay(np.asarray(self.picture), self.logits > 0), f"“{self.prediction.phrases[0].text}”")

    def heat(self, axes: Any, grid: Tensor, title: str) -> None:
        """Each map runs from zero to its own peak, so an even attention looks even."""
        show(axes, self.picture.convert("L").convert("RGB"), title)
        axes.imshow(original_logits(grid.cpu(), self.placement).numpy(), cmap="inferno", alpha=0.7, vmin=0)


def _draw_vlt(
    path: Destination, panels: _Panels, attention: VLTAttention, words: list[str], point: Sequence[int] | None
) -> None:
    height, width = panels.logits.shape
    if point is None:
        # A presence head flattens the peak, and then its middle serves best.
        peak = np.argwhere(panels.logits >= panels.logits.max() - 1e-4)
        y, x = peak[np.square(peak - peak.mean(0)).sum(1).argmin()]
        down, across = (y + 0.5) / height, (x + 0.5) / width
    else:
        down, across = (point[1] + 0.5) / panels.original[0], (point[0] + 0.5) / panels.original[1]
        if not (0 < down < 1 and 0 < across < 1):
            raise InputError(
                f"--point must lie in the image, which is {panels.original[1]}×{panels.original[0]}"
            )
    placement, grid = panels.placement, round(attention.encoder.shape[1] ** 0.5)
    row = int((placement.rows.start + down * placement.size[0]) * grid / placement.side)
    column = int((placement.columns.start + across * placement.size[1]) * grid / placement.side)

    widths = [2.3, 2.3]
    if attention.word_weights is not None:
        widths.append(max(1.8, 0.3 * len(words) + 0.9))
    if attention.confidence is not None:
        widths.append(1)
    with figure(path, sum(widths), max(panels.height, 3.2), dpi=200) as sheet:
        mask_axes, heat_axes, *table_axes = sheet.subplots(1, len(widths), width_ratios=widths)
        panels.mask(mask_axes)
        panels.heat(
            heat_axes,
            attention.encoder[0, row * grid + column].view(grid, grid),
            "Encoder attention from +",
        )
        heat_axes.plot(
            across * width - 0.5, down * height - 0.5, "+", color="cyan", markersize=11, markeredgewidth=2
        )
        if attention.word_weights is not None:
            axes, count = table_axes[0], attention.word_weights.shape[1]
            _table(axes, attention.word_weights[0], words, "Weights over the words")
            axes.set_ylabel("Query")
            axes.set_yticks(range(count), range(1, count + 1), fontsize=7)
        if attention.confidence is not None:
            axes, count = table_axes[-1], attention.confidence.shape[1]
            axes.barh(range(count), attention.confidence[0].tolist(), color="#3b6fb6")
            axes.set(title="Confidence", xlim=(0, 1), ylim=(count - 0.5, -0.5), yticks=[], xticks=[0, 1])
            axes.spines[["top", "right"]].set_visible(False)


def _draw_lscm(
    path: Destination, panels: _Panels, attention: LSCMAttention, words: list[str], parents: Sequence[int]
) -> None:
    columns = min(len(words) + 1, WORDS_PER_ROW)
    rows = -(-(len(words) + 1) // columns)
    table_side = 0 if attention.adjacency is None else max(2.8, 0.25 * len(words) + 1.2)
    with figure(
        path, 2 * columns + table_side, max(panels.height * rows, table_side * 0.9), dpi=200
    ) as sheet:
        pictures = sheet
        if attention.adjacency is not None:
            pictures, table = sheet.subfigures(1, 2, width_ratios=[2 * columns, table_side])
            axes = table.subplots()
            _table(axes, attention.adjacency[0], words, "Adjacency (○ tree edge)", aspect="equal")
            axes.set_yticks(range(len(words)), words)
            edges = [(w, p) for w, p in enumerate(parents[: len(words)]) if p != w and 0 <= p < len(words)]
            for child, parent in edges:
                axes.scatter([child, parent], [parent, child], s=30, facecolors="none", edgecolors="#f28e2b")
        panels.mask(pictures.add_subplot(rows, columns, 1))
        for number, word in enumerate(words):
            panels.heat(pictures.add_subplot(rows, columns, number + 2), attention.words[0, number], word)


def _table(axes: Any, values: Tensor, words: list[str], title: str, aspect: str = "auto") -> None:
    cells = axes.imshow(values.float().cpu().numpy(), cmap="Blues", vmin=0, aspect=aspect)
    axes.figure.colorbar(cells, ax=axes, fraction=0.06, shrink=0.8)
    axes.set_title(title)
    axes.set_xticks(range(len(words)), words, rotation=45, ha="right", rotation_mode="anchor")
