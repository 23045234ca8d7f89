"""Scores from integer pixel counts, one pair per expression."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from refseg_fast.data.records import Expression

THRESHOLDS = (5, 6, 7, 8, 9)  # Tenths, so that an IoU exactly on a threshold compares exactly.


class Result(NamedTuple):
    id: str
    image: str
    text: str
    kind: str | None
    intersection: int
    union: int

    @property
    def iou(self) -> float:
        """Empty against empty scores 1."""
        return self.intersection / self.union if self.union else 1.0


def pixel_counts(mask: Tensor, truth: np.ndarray) -> Tensor:
    """The intersection and the union of a bool mask with a true one. On a GPU, nothing waits for them."""
    if mask.is_cpu:
        # NumPy counts many times as fast as torch, once both masks lie in one order.
        predicted, true = mask.numpy(), np.ascontiguousarray(truth != 0)
        return torch.tensor([np.count_nonzero(predicted & true), np.count_nonzero(predicted | true)])
    on_gpu = torch.from_numpy(truth != 0).pin_memory().to(mask.device, non_blocking=True)
    return torch.stack([mask & on_gpu, mask | on_gpu]).sum((1, 2))


def result_of(scene: str, expression: Expression, counts: Sequence[int]) -> Result:
    return Result(expression.id, scene, expression.text, expression.kind, counts[0], counts[1])


def _mean_iou(results: Sequence[Result]) -> float:
    return math.fsum(result.iou for result in results) / len(results)


def summarize(results: Sequence[Result], split: str, protocol: str) -> dict[str, Any]:
    counts = np.array([(r.intersection, r.union) if r.union else (1, 1) for r in results])
    reaches = np.greater_equal if protocol == "lscm" else np.greater
    union = sum(result.union for result in results)
    scores = {
        "split": split,
        "mean_iou": _mean_iou(results),
        "overall_iou": sum(result.intersection for result in results) / union if union else 1.0,
        "precision": {
            f"0.{x}": float(reaches(10 * counts[:, 0], x * counts[:, 1]).mean()) for x in THRESHOLDS
        },
        "samples": len(results),
        "protocol": protocol,
    }
    if kinds := sorted({result.kind for result in results if result.kind}):
        scores["mean_iou_by_kind"] = {
            kind: _mean_iou([r for r in results if r.kind == kind]) for kind in kinds
        }
    return scores


def describe(scores: dict[str, Any]) -> str:
    text = (
        f"{scores['split']}: mean IoU {scores['mean_iou']:.4f}, overall IoU {scores['overall_iou']:.4f} "
        f"({scores['samples']:,} expressions, {scores['protocol']} protocol)"
    )
    if "mean_iou_by_kind" in scores:
        text += "\n  by kind: " + ", ".join(
            f"{kind} {iou:.3f}" for kind, iou in scores["mean_iou_by_kind"].items()
        )
    return text
