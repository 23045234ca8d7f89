"""Scores every expression of a split once, over however many processes there are."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.batches import Sample, ScoringBatch, ScoringBatches, loading
from refseg_fast.data.masks import read_mask_file
from refseg_fast.data.records import Split
from refseg_fast.data.sampling import scoring_plan
from refseg_fast.errors import InputError
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE, coarse_logits
from refseg_fast.inference.protocols import protocol_masks
from refseg_fast.models import SegmentationModel
from refseg_fast.scoring.scores import Result, compare
from refseg_fast.terminal import progress


def predicted_masks(
    model: SegmentationModel, batch: ScoringBatch, protocol: str = "standard", **options: Any
) -> Iterator[tuple[Sample, Tensor]]:
    coarse = coarse_logits(model, batch.images, batch.expressions, **options)
    counts = batch.expressions.image_index.bincount().tolist()
    samples = iter(batch.samples)
    for image, logits in zip(batch.images, coarse.split(counts), strict=True):
        own = list(itertools.islice(samples, len(logits)))
        yield from zip(own, protocol_masks(protocol, logits, own[0].placement, image), strict=True)


def score_model(
    checkpoint: Checkpoint,
    split: Split,
    *,
    protocol: str = "standard",
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: str = "float32",
    workers: int = 0,
    shuffle_sentences: bool = False,
) -> list[Result]:
    """In the split's order, on every process."""
    model, was_training = checkpoint.model, checkpoint.model.training
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    plan = scoring_plan(split, batch_size)
    plan = plan[len(plan) * rank // world : len(plan) * (rank + 1) // world]
    batches = ScoringBatches(split, checkpoint.tokenizer, model.config.image_size, shuffle_sentences)
    results = []
    model.eval()
    with (
        loading(batches, plan, workers, model.device) as loaded,
        progress(f"Scoring {split.name}", len(plan)) as advance,
    ):
        for batch in loaded:
            for sample, mask in predicted_masks(
                model, batch, protocol, batch_size=batch_size, precision=precision
            ):
                results.append(compare(sample.scene, sample.expression, mask, sample.truth))
            advance()
    model.train(was_training)
    if world == 1:
        return results
    parts: list[Any] = [None] * world
    dist.all_gather_object(parts, results)
    return list(itertools.chain.from_iterable(parts))


def score_masks(folder: Path, split: Split) -> list[Result]:
    """Scores `<expression id>.png` files."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder: --masks names one with an <expression id>.png per expression"
        )
    scenes = [split.scene(index) for index in range(split.image_count)]
    missing = [
        f"{e.id}.png" for scene in scenes for e in scene.expressions if not (folder / f"{e.id}.png").is_file()
    ]
    if missing:
        raise InputError(
            f"{folder} lacks {len(missing):,} of the {split.expression_count:,} masks of {split.name}, "
            f"such as {', '.join(missing[:3])}: each expression needs one"
        )
    results = []
    with progress(f"Scoring {split.name}", len(scenes)) as advance:
        for scene in scenes:
            for expression in scene.expressions:
                truth = scene.mask(expression.object) != 0
                mask = read_mask_file(folder / f"{expression.id}.png", truth.shape)
                results.append(
                    compare(scene.name, expression, torch.from_numpy(mask), torch.from_numpy(truth))
                )
            advance()
    return results
