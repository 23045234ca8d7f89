"""How a model is optimised. Each preset has its recipe, beside its model."""

import math
from dataclasses import dataclass
from typing import Literal

from refseg_fast.settings import require_at_least


@dataclass(kw_only=True)
class Recipe:
    """The optimisation.

    Attributes:
        batch_size: Expressions per step, over all processes and accumulation.
        expressions_per_image: Up to this many of a batch's expressions share one pass over their image.
        one_per_object: An epoch draws one expression of each object, not all of them.
        epochs: The schedule's length in passes over the data, unless min_steps is longer.
        min_steps: The schedule's least length, in steps.
        optimizer: With adam, weight decay is an L2 term of the loss. With adamw it is decoupled. muon is
            adamw with orthogonal updates for the head's matrices, and learns more in few steps.
        learning_rate: The learning rate at its peak.
        encoder_rate: The share of the learning rate at which a pretrained transformer, or any encoder from
            the hub or a folder, is fine-tuned.
        schedule: cosine, after a warm-up; tenths, at 80% and 90%; or polynomial, of power 0.9 toward 1e-5.
        weight_decay: The factor of a weight in its own gradient, or in its adamw update.
        decay_linear: Whether linear layers decay, as convolutions do.
        sum_pixels: Sums the cross-entropy over the pixels, as the papers' releases do, in place of the mean.
        loss_stride: The loss is taken at this many times below the input's size, which saves time.
        dice: The weight of the Dice loss, which is added to the cross-entropy.
        level_weight: The weight of each auxiliary head (LSCM's per-level ones). The mask has the rest.
        clip_norm: A longer gradient is scaled down to this norm.
        augment: Random zoom and shift, and mirroring with "left" and "right" exchanged.
        views: Augmentation takes turns with this many views of each image, so that their features can be
            cached. With null, every view is new.
        validations: How many times the model is validated, evenly spaced over the schedule.
    """

    batch_size: int = 32
    expressions_per_image: int = 1
    one_per_object: bool = False
    epochs: int = 0
    min_steps: int = 0
    optimizer: Literal["adam", "adamw", "muon"] = "adamw"
    learning_rate: float = 1e-3
    encoder_rate: float = 0.01
    schedule: Literal["cosine", "tenths", "polynomial"] = "cosine"
    weight_decay: float = 0.01
    decay_linear: bool = True
    sum_pixels: bool = False
    loss_stride: int = 1
    dice: float = 0.0
    level_weight: float = 0.1
    clip_norm: float | None = None
    augment: bool = False
    views: int | None = None
    validations: int = 5

    def __post_init__(self) -> None:
        require_at_least(
            1, self, "recipe.", "batch_size", "expressions_per_image", "validations", "loss_stride", "views"
        )
        require_at_least(0, self, "recipe.", *vars(self))

    def learning_rate_at(self, step: int, length: int) -> float:
        progress = step / length
        if self.schedule == "tenths":
            drops = sum(10 * step >= tenths * length for tenths in (8, 9))
            return self.learning_rate * 0.1**drops
        if self.schedule == "polynomial":
            end = min(self.learning_rate, 1e-5)
            return (self.learning_rate - end) * (1 - progress) ** 0.9 + end
        return (
            self.learning_rate * min(1, (step + 1) / (0.05 * length)) * (1 + math.cos(math.pi * progress)) / 2
        )
