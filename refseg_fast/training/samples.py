"""A sheet of a few samples: with their true masks, or with a model's."""

from pathlib import Path

import numpy as np

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.batches import ScoringBatches
from refseg_fast.data.records import Split
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.pictures.figures import figure, show
from refseg_fast.pictures.overlay import overlay
from refseg_fast.scoring.evaluation import predicted_masks, score_batch

COLUMNS, MOST = 4, 8


def draw_samples(path: Path, split: Split, checkpoint: Checkpoint | None = None) -> None:
    images = np.unique(np.linspace(0, split.image_count - 1, MOST).astype(int)).tolist()
    rows, columns = -(-len(images) // COLUMNS), min(COLUMNS, len(images))
    with figure(path, 2.3 * columns, 2.6 * rows, dpi=100) as sheet:
        for cell, index in enumerate(images, 1):
            scene = split.scene(index)
            expression = scene.expressions[0]
            mask, title = scene.mask(expression.object), f"“{expression.text}”"
            if checkpoint:
                batches = ScoringBatches(split, checkpoint.tokenizer, checkpoint.model.config.image_size)
                batch = batches[MicroBatch([Group(index, [0])])]
                coarse = coarse_logits(checkpoint.model, batch.images, batch.expressions)
                mask = next(predicted_masks(batch, coarse)).cpu().numpy()
                title += f" IoU={score_batch(batch, coarse)[0].iou:.2f}"
            show(sheet.add_subplot(rows, columns, cell), overlay(scene.image(), mask, 400), title)
