"""What a model attended to, after VLT's Figure 9 and LSCM's Figure 5."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from refseg_fast.errors import InputError
from refseg_fast.inference.protocols import original_logits
from refseg_fast.inference.segmenter import Phrase, Prediction, Segmenter
from refseg_fast.pictures.figures import figure, show
from refseg_fast.pictures.overlay import overlay
from refseg_fast.terminal import printable

PANEL_PIXELS = 640
WORDS_PER_ROW = 5


def draw_explanation(
    path: Path, segmenter: Segmenter, image: np.ndarray, phrase: Phrase, point: Sequence[int] | None = None
) -> None:
    seen: dict[str, Tensor] = {}
    prediction = segmenter.segment(image, [phrase], seen)
    if not seen:
        raise InputError("this model was trained without its attention parts: leave out --explain")
    maps = {name: tensor[0].float().cpu() for name, tensor in seen.items()}
    words = [printable(word) for word in phrase.sentence.words[: segmenter.model.config.text.max_words]]
    panels = _Panels(image, prediction)
    if "word_attention" in maps:
        _draw_lscm(path, panels, maps, words, phrase.sentence.parents)
    else:
        _draw_vlt(path, panels, maps, words, point)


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
        axes.imshow(original_logits(grid, self.placement).numpy(), cmap="inferno", alpha=0.7, vmin=0)


def _draw_vlt(
    path: Path, panels: _Panels, maps: dict[str, Tensor], words: list[str], point: Sequence[int] | None
) -> None:
    height, width = panels.logits.shape
    if point is None:
        y, x = np.unravel_index(panels.logits.argmax(), (height, width))
        down, across = (y + 0.5) / height, (x + 0.5) / width
    else:
        down, across = (point[1] + 0.5) / panels.original[0], (point[0] + 0.5) / panels.original[1]
        if not (0 < down < 1 and 0 < across < 1):
            raise InputError(
                f"--point must lie in the image, which is {panels.original[1]}×{panels.original[0]}"
            )
    placement, grid = panels.placement, round(len(maps["encoder_attention"]) ** 0.5)
    row = int((placement.rows.start + down * placement.size[0]) * grid / placement.side)
    column = int((placement.columns.start + across * placement.size[1]) * grid / placement.side)

    tables = [(name, maps[name]) for name in ("word_weights", "confidence") if name in maps]
    widths = [
        2.3,
        2.3,
        *(max(1.8, 0.3 * len(words) + 0.9) if name == "word_weights" else 1 for name, _ in tables),
    ]
    with figure(path, sum(widths), max(panels.height, 3.2), dpi=200) as sheet:
        mask_axes, heat_axes, *table_axes = sheet.subplots(1, len(widths), width_ratios=widths)
        panels.mask(mask_axes)
        panels.heat(
            heat_axes,
            maps["encoder_attention"][row * grid + column].view(grid, grid),
            "Encoder attention from +",
        )
        heat_axes.plot(
            across * width - 0.5, down * height - 0.5, "+", color="cyan", markersize=11, markeredgewidth=2
        )
        for axes, (name, values) in zip(table_axes, tables, strict=True):
            if name == "word_weights":
                _table(axes, values, words, "Weights over the words")
                axes.set_ylabel("Query")
                axes.set_yticks(range(len(values)), range(1, len(values) + 1), fontsize=7)
            else:
                axes.barh(range(len(values)), values, color="#3b6fb6")
                axes.set(
                    title="Confidence", xlim=(0, 1), ylim=(len(values) - 0.5, -0.5), yticks=[], xticks=[0, 1]
                )
                axes.spines[["top", "right"]].set_visible(False)


def _draw_lscm(
    path: Path, panels: _Panels, maps: dict[str, Tensor], words: list[str], parents: Sequence[int]
) -> None:
    columns = min(len(words) + 1, WORDS_PER_ROW)
    rows = -(-(len(words) + 1) // columns)
    table_side = max(2.8, 0.25 * len(words) + 1.2) if "adjacency" in maps else 0
    with figure(
        path, 2 * columns + table_side, max(panels.height * rows, table_side * 0.9), dpi=200
    ) as sheet:
        pictures = sheet
        if table_side:
            pictures, table = sheet.subfigures(1, 2, width_ratios=[2 * columns, table_side])
            axes = table.subplots()
            _table(axes, maps["adjacency"], words, "Adjacency (○ tree edge)", aspect="equal")
            axes.set_yticks(range(len(words)), words)
            edges = [(w, p) for w, p in enumerate(parents[: len(words)]) if p != w and 0 <= p < len(words)]
            for child, parent in edges:
                axes.scatter([child, parent], [parent, child], s=30, facecolors="none", edgecolors="#f28e2b")
        panels.mask(pictures.add_subplot(rows, columns, 1))
        for number, word in enumerate(words):
            panels.heat(pictures.add_subplot(rows, columns, number + 2), maps["word_attention"][number], word)


def _table(axes: Any, values: Tensor, words: list[str], title: str, aspect: str = "auto") -> None:
    cells = axes.imshow(values.numpy(), cmap="Blues", vmin=0, aspect=aspect)
    axes.figure.colorbar(cells, ax=axes, fraction=0.06, shrink=0.8)
    axes.set_title(title)
    axes.set_xticks(range(len(words)), words, rotation=45, ha="right", rotation_mode="anchor")
