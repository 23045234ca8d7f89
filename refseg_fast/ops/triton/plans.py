"""The attention kernels' tiles. They depend on the card and the precision, and never on a call's sizes."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from refseg_fast.ops.triton.cards import Card

MOST_WORDS = 64
# Positions along one axis are 32-bit, with room to step past the end. Offsets are 64-bit.
MOST_ROWS = 2**30


@dataclasses.dataclass(frozen=True)
class Plan:
    """One step of a kernel takes `words` × `rows` × `channels`, where rows are pixels or queries."""

    words: int
    rows: int
    channels: int
    warps: int
    stages: int = 1
    precision: str = "ieee"
    per_processor: int = 1
    """How many of a scan's programs share a processor."""


class Plans(NamedTuple):
    """A scan reads the pixels, or their gradient, and a spread writes them."""

    word_attention: Plan
    gather_scan: Plan
    distribute_scan: Plan
    normalized_scan: Plan
    spread: Plan
    merge: Plan = Plan(words=1, rows=8, channels=256, warps=4)
    """Has no product. Its rows are the programs whose partial sums it adds."""


@functools.cache
def plans_for(card: Card, dtype: torch.dtype, allow_tf32: bool) -> Plans:
    """Scans take tiles as tall as registers and shared memory allow, to update their sums less often."""
    if card.has_tensor_cores and dtype != torch.float32:
        roomy = card.capability == 90
        return Plans(
            word_attention=Plan(MOST_WORDS, rows=64, channels=64, warps=8, stages=3),
            gather_scan=Plan(words=32, rows=128, channels=64, warps=8, stages=4 if roomy else 3),
            distribute_scan=Plan(words=32, rows=128 if roomy else 64, channels=64, warps=8, stages=3),
            normalized_scan=Plan(words=32, rows=64, channels=64, warps=8, stages=4),
            spread=Plan(words=32, rows=64, channels=64, warps=4, stages=3),
        )
    if card.has_tensor_cores and allow_tf32:
        return Plans(
            word_attention=Plan(MOST_WORDS, rows=64, channels=32, warps=8, stages=3, precision="tf32"),
            gather_scan=Plan(words=32, rows=64, channels=64, warps=8, stages=3, precision="tf32"),
            distribute_scan=Plan(words=32, rows=64, channels=32, warps=8, stages=4, precision="tf32"),
            normalized_scan=Plan(words=32, rows=32, channels=32, warps=8, stages=4, precision="tf32"),
            spread=Plan(words=32, rows=64, channels=32, warps=4, stages=3, precision="tf32"),
        )
    # Without tensor cores a thread holds whole rows of both operands, so larger tiles spill.
    return Plans(
        word_attention=Plan(MOST_WORDS, rows=64, channels=16, warps=8, stages=2),
        gather_scan=Plan(words=32, rows=64, channels=32, warps=8, stages=3),
        distribute_scan=Plan(words=32, rows=32, channels=32, warps=8, stages=3),
        normalized_scan=Plan(words=32, rows=32, channels=32, warps=8, stages=3),
        spread=Plan(words=32, rows=32, channels=64, warps=8, stages=2),
    )
