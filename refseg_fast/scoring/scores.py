"""Scores from integer pixel counts, one set per expression."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from refseg_fast.data.records import Expression
from refseg_fast.terminal import numbered

THRESHOLDS = (5, 6, 7, 8, 9)  # Tenths, so that an IoU exactly on a threshold compares exactly.
NO_VALUE = "(none)"
METRICS = {
    "mean_iou": "mean IoU",
    "overall_iou": "overall IoU",
    "no_target_accuracy": "no-target accuracy",
    "target_accuracy": "target accuracy",
}

Scores = dict[str, Any]


class Result(NamedTuple):
    id: str
    image: str
    text: str
    kind: str | None
    intersection: int
    union: int
    predicted: int = 0
    """The answer's pixels. Ignored ones are in none of the three counts."""
    no_target: bool = False
    made: bool = False
    columns: Mapping[str, str] = {}

    @property
    def iou(self) -> float:
        """Empty against empty scores 1."""
        return self.intersection / self.union if self.union else 1.0


def pixel_counts(mask: Tensor, truth: np.ndarray, ignored: np.ndarray | None = None) -> Tensor:
    """A bool mask's intersection and union with a true one, and its area. A GPU is not waited for."""
    # NumPy counts many times as fast as torch, once the masks lie in one order.
    true = np.ascontiguousarray(truth != 0)
    counted = None if ignored is None else np.ascontiguousarray(ignored == 0)
    if counted is not None:
        true &= counted
    if mask.is_cpu:
        predicted = mask.numpy() if counted is None else mask.numpy() & counted
        return torch.tensor([np.count_nonzero(p) for p in (predicted & true, predicted | true, predicted)])

    def on_gpu(pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels).pin_memory().to(mask.device, non_blocking=True)

    mask, target = mask if counted is None else mask & on_gpu(counted), on_gpu(true)
    return torch.stack([mask & target, mask | target, mask]).sum((1, 2))


def result_of(scene: str, expression: Expression, counts: Sequence[int]) -> Result:
    e, (intersection, union, predicted) = expression, counts
    return Result(
        e.id, scene, e.text, e.kind, intersection, union, predicted, e.no_target, e.made, dict(e.columns)
    )


def columns_of(item: Expression | Result) -> Mapping[str, str]:
    """What it can be grouped by."""
    return {"kind": item.kind, **item.columns} if item.kind else item.columns


def _mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def _ious(results: Sequence[Result]) -> Scores:
    union = sum(result.union for result in results)
    return {
        "mean_iou": _mean([result.iou for result in results]),
        "overall_iou": sum(result.intersection for result in results) / union if union else 1.0,
    }


def _accuracies(results: Sequence[Result]) -> Scores:
    """gRefCOCO's N-acc and T-acc. An answer says "no target" by being empty."""
    absent = [result.predicted == 0 for result in results if result.no_target]
    return {
        "no_target_samples": len(absent),
        "no_target_accuracy": _mean(absent),
        "target_accuracy": _mean([result.predicted > 0 for result in results if not result.no_target]),
    }


def summarize(results: Sequence[Result], split: str, protocol: str, by: Sequence[str] = ()) -> Scores:
    # As in gRefCOCO's own code, Pr@X is of the phrases that have a target.
    counts = [(r.intersection, r.union) if r.union else (1, 1) for r in results if not r.no_target]
    least = 0 if protocol == "lscm" else 1
    scores = {
        "split": split,
        **_ious(results),
        "precision": {f"0.{x}": _mean([10 * i - x * u >= least for i, u in counts]) for x in THRESHOLDS},
        "samples": len(results),
        "protocol": protocol,
    }
    has_no_target = any(result.no_target for result in results)
    if has_no_target:
        scores |= _accuracies(results)
    if made := sum(result.made for result in results):
        scores["made_samples"] = made
    if kinds := sorted({result.kind for result in results if result.kind}):
        scores["mean_iou_by_kind"] = {
            kind: _mean([r.iou for r in results if r.kind == kind]) for kind in kinds
        }
    for column in by:
        scores.setdefault("by", {})[column] = {
            value: {**_ious(group), "samples": len(group), **(_accuracies(group) if has_no_target else {})}
            for value, group in _groups(results, column)
        }
    return scores


def _groups(results: Sequence[Result], column: str) -> list[tuple[str, list[Result]]]:
    """The largest first."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[columns_of(result).get(column) or NO_VALUE].append(result)
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def fraction(value: float | None) -> str:
    """None is the score of no samples."""
    return "n/a" if value is None else f"{value:.4f}"


def describe(scores: Scores) -> str:
    text = (
        f"{scores['split']}: mean IoU {scores['mean_iou']:.4f}, overall IoU {scores['overall_iou']:.4f} "
        f"({numbered(scores['samples'], 'expression[|s]')}, {scores['protocol']} protocol)"
    )
    if absent := scores.get("no_target_samples"):
        text += (
            f"\n  no-target accuracy {scores['no_target_accuracy']:.4f} (of {absent:,}), "
            f"target accuracy {fraction(scores['target_accuracy'])} (of {scores['samples'] - absent:,})"
        )
    if "mean_iou_by_kind" in scores:
        text += "\n  by kind: " + ", ".join(
            f"{kind} {iou:.3f}" for kind, iou in scores["mean_iou_by_kind"].items()
        )
    return text


def remarks(scores: Scores) -> list[str]:
    """What a reader must know before quoting these scores."""
    lines = []
    if scores.get("shuffled_sentences"):
        lines.append("the sentences were shuffled")
    if made := scores.get("made_samples"):
        lines.append(f"{made:,} of these phrases were made from category names")
    if overlap := scores.get("images_seen_in_training"):
        lines.append(f"{overlap:,} of these images were also trained on")
    if paper := scores.get("published"):
        lines.append(f"published {METRICS[paper['metric']]} {paper['value']:.4f}: {paper['differences']}")
    return lines
