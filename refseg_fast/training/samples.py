"""A sheet of a few samples with their true masks, and beside each a model's."""

from pathlib import Path

import numpy as np

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.batches import ScoringBatches
from refseg_fast.data.records import Split
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.pictures.figures import figure, show, title
from refseg_fast.pictures.overlay import thumbnail
from refseg_fast.scoring.evaluation import predicted_masks, score_batch

COLUMNS, MOST = 4, 8


def draw_samples(path: Path, split: Split, checkpoint: Checkpoint | None = None) -> None:
    images = np.unique(np.linspace(0, split.image_count - 1, MOST).astype(int)).tolist()
    rows, columns = -(-len(images) // COLUMNS), min(COLUMNS, len(images))
    with figure(path, (3.6 if checkpoint else 2.3) * columns, 2.6 * rows, dpi=100) as sheet:
        cells = sheet.subfigures(rows, columns, squeeze=False, wspace=0.04).flat
        for cell, index in zip(cells, images, strict=False):
            scene = split.scene(index)
            expression, image = scene.expressions[0], scene.image()
            ignored = scene.ignore(expression.object)
            truth = thumbnail(image, scene.mask(expression.object), ignored, is_truth=True)
            panels = {"truth: no target" if expression.no_target else "truth": truth}
            if checkpoint:
                mask, iou = _answer(checkpoint, split, index)
                panels[f"model: IoU {iou:.2f}"] = thumbnail(image, mask, ignored)
            cell.suptitle(title(f"“{expression.text}”"))
            for axes, (name, picture) in zip(
                cell.subplots(1, len(panels), squeeze=False).flat, panels.items(), strict=True
            ):
                show(axes, picture, name)
                axes.set_anchor("N")


def _answer(checkpoint: Checkpoint, split: Split, image: int) -> tuple[np.ndarray, float]:
    """To the image's first expression."""
    batches = ScoringBatches(split, checkpoint.tokenizer, checkpoint.model.config.image_size)
    batch = batches[MicroBatch([Group(image, [0])])]
    coarse = coarse_logits(checkpoint.model, batch.images, batch.expressions)
    answer = (batch, coarse, "standard", checkpoint.follows_edges)
    return next(predicted_masks(*answer)).cpu().numpy(), score_batch(*answer)[0].iou
