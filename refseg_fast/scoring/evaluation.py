"""Scores every expression of a split once, over however many processes there are."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.batches import ScoringBatch, ScoringBatches, loading
from refseg_fast.data.mask_files import read_mask_file
from refseg_fast.data.records import Split
from refseg_fast.data.sampling import scoring_plan
from refseg_fast.errors import InputError
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE, coarse_logits
from refseg_fast.inference.protocols import protocol_masks
from refseg_fast.scoring.scores import Result, pixel_counts, result_of
from refseg_fast.terminal import progress

# On a GPU's machine, the CRF takes this many batches at a time.
CRF_THREADS = min(8, os.cpu_count() or 1)


def predicted_masks(batch: ScoringBatch, coarse: Tensor, protocol: str = "standard") -> Iterator[Tensor]:
    """From a batch's logits to each of its samples' masks, one at a time."""
    first = 0
    for number, count in enumerate(batch.expressions.image_index.bincount().tolist()):
        # Only the CRF looks at pixels, so other batches may hold features in their place.
        image = batch.images[number] if protocol == "lscm" else torch.empty(0)
        yield from protocol_masks(
            protocol, coarse[first : first + count], batch.samples[first].placement, image
        )
        first += count


def score_batch(batch: ScoringBatch, coarse: Tensor, protocol: str = "standard") -> list[Result]:
    """It waits for a GPU once, at the end."""
    truth_of = functools.lru_cache(1)(lambda scene, number: scene.mask(number))
    pairs = zip(batch.samples, predicted_masks(batch, coarse, protocol), strict=True)
    counts = torch.stack([pixel_counts(mask, truth_of(s.scene, s.expression.object)) for s, mask in pairs])
    return [
        result_of(s.scene.name, s.expression, c) for s, c in zip(batch.samples, counts.tolist(), strict=True)
    ]


def _score_beside(
    predictions: Iterable[tuple[ScoringBatch, Tensor]], protocol: str
) -> Iterator[list[Result]]:
    """`score_batch` on other threads, in order, while this one keeps the GPU at work."""
    with ThreadPoolExecutor(CRF_THREADS) as pool:
        pending: collections.deque[Future[list[Result]]] = collections.deque()
        for batch, coarse in predictions:
            pending.append(pool.submit(score_batch, batch, coarse.cpu(), protocol))
            if len(pending) > CRF_THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def score_model(
    checkpoint: Checkpoint,
    split: Split,
    *,
    protocol: str = "standard",
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: str = "float32",
    workers: int = 0,
    shuffle_sentences: bool = False,
    batches: ScoringBatches | None = None,
    logits_of: Callable[[ScoringBatch], Tensor] | None = None,
) -> list[Result]:
    """In the split's order, on every process.

    `batches` and `logits_of` replace the split's own batches, and the way from one to its logits `[E,h,w]`.
    """
    model, was_training = checkpoint.model, checkpoint.model.training
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    plan = scoring_plan(split, batch_size)
    plan = plan[len(plan) * rank // world : len(plan) * (rank + 1) // world]
    if batches is None:
        batches = ScoringBatches(split, checkpoint.tokenizer, model.config.image_size, shuffle_sentences)

    def from_pixels(batch: ScoringBatch) -> Tensor:
        return coarse_logits(
            model, batch.images, batch.expressions, batch_size=batch_size, precision=precision
        )

    results = []
    model.eval()
    with (
        loading(batches, plan, workers, model.device) as loaded,
        progress(f"Scoring {split.name}", len(plan)) as advance,
    ):
        predictions = ((batch, (logits_of or from_pixels)(batch)) for batch in loaded)
        if protocol == "lscm" and model.device.type == "cuda":
            scored = _score_beside(predictions, protocol)
        else:
            scored = (score_batch(batch, coarse, protocol) for batch, coarse in predictions)
        for batch_results in scored:
            results += batch_results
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
                truth = scene.mask(expression.object)
                mask = read_mask_file(folder / f"{expression.id}.png", truth.shape)
                counts = pixel_counts(torch.from_numpy(mask), truth).tolist()
                results.append(result_of(scene.name, expression, counts))
            advance()
    return results
