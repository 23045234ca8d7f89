"""Scores every expression of a split once, over however many processes there are."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.batches import ScoringBatch, ScoringBatches, loading, unrelated_expressions
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.data.sampling import scoring_plan
from refseg_fast.inference.edges import Edges
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE, coarse_logits
from refseg_fast.inference.protocols import protocol_masks
from refseg_fast.scoring.predictors import Predictor, masks_of, without_phrase_warnings
from refseg_fast.scoring.scores import Result, pixel_counts, result_of
from refseg_fast.terminal import progress

# On a GPU's machine, the CRF takes this many batches at a time.
CRF_THREADS = min(8, os.cpu_count() or 1)


def predicted_masks(
    batch: ScoringBatch, coarse: Tensor, protocol: str = "standard", follow_edges: bool = False
) -> Iterator[Tensor]:
    """From a batch's logits to each of its samples' masks, one at a time."""
    first = 0
    for number, count in enumerate(batch.expressions.image_index.bincount().tolist()):
        # Only the CRF looks at pixels, so other batches may hold features in their place.
        image = batch.images[number] if protocol == "lscm" else torch.empty(0)
        scene, _, placement = batch.samples[first]
        edges = Edges(scene.image()) if follow_edges and protocol == "standard" else None
        yield from protocol_masks(protocol, coarse[first : first + count], placement, image, edges)
        first += count


def score_batch(
    batch: ScoringBatch, coarse: Tensor, protocol: str = "standard", follow_edges: bool = False
) -> list[Result]:
    return _compared(
        [(s.scene, s.expression) for s in batch.samples],
        predicted_masks(batch, coarse, protocol, follow_edges),
    )


def _compared(asked: Sequence[tuple[Scene, Expression]], masks: Iterable[Tensor]) -> list[Result]:
    """It waits for a GPU once, at the end."""
    truth_of = functools.lru_cache(1)(lambda scene, number: (scene.mask(number), scene.ignore(number)))
    counts = [
        pixel_counts(mask, *truth_of(scene, e.object)) for (scene, e), mask in zip(asked, masks, strict=True)
    ]
    return [
        result_of(scene.name, e, c) for (scene, e), c in zip(asked, torch.stack(counts).tolist(), strict=True)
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
    across_processes: bool = True,
    batches: ScoringBatches | None = None,
    logits_of: Callable[[ScoringBatch], Tensor] | None = None,
) -> list[Result]:
    """In the split's order, on every process.

    `batches` and `logits_of` replace the split's own batches, and the way from one to its logits `[E,h,w]`.
    """
    model = checkpoint.model
    plan = _own_part(scoring_plan(split, batch_size), across_processes)
    if batches is None:
        batches = ScoringBatches(split, checkpoint.tokenizer, model.config.image_size, shuffle_sentences)

    def from_pixels(batch: ScoringBatch) -> Tensor:
        return coarse_logits(
            model, batch.images, batch.expressions, batch_size=batch_size, precision=precision
        )

    results = []
    with (
        _in_eval_mode(model),
        loading(batches, plan, workers, model.device) as loaded,
        progress(f"Scoring {split.name}", len(plan)) as advance,
    ):
        predictions = ((batch, (logits_of or from_pixels)(batch)) for batch in loaded)
        if protocol == "lscm" and model.device.type == "cuda":
            scored = _score_beside(predictions, protocol)
        else:
            scored = (score_batch(*pair, protocol, checkpoint.follows_edges) for pair in predictions)
        for batch_results in scored:
            results += batch_results
            advance()
    return _from_all_processes(results, across_processes)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def score_photos(
    predict: Predictor,
    split: Split,
    protocol: str = "standard",
    shuffle_sentences: bool = False,
    across_processes: bool = False,
) -> list[Result]:
    """Asks for one photo's masks at a time."""
    images, results = _own_part(range(split.image_count), across_processes), []
    with progress(f"Scoring {split.name}", len(images)) as advance, without_phrase_warnings():
        for index in images:
            scene = split.scene(index)
            asked = unrelated_expressions(split, index) if shuffle_sentences else scene.expressions
            results += _compared(
                [(scene, e) for e in scene.expressions], masks_of(predict, scene, asked, protocol)
            )
            advance()
    return _from_all_processes(results, across_processes)


def _own_part[Item](work: Sequence[Item], is_shared: bool) -> Sequence[Item]:
    rank, world = (dist.get_rank(), dist.get_world_size()) if is_shared and dist.is_initialized() else (0, 1)
    return work[len(work) * rank // world : len(work) * (rank + 1) // world]


def _from_all_processes(results: list[Result], is_shared: bool) -> list[Result]:
    if not (is_shared and dist.is_initialized()):
        return results
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, results)
    return list(itertools.chain.from_iterable(parts))
