"""The loss and its optimizer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.origins import learned_parameters
from refseg_fast.training.muon import Muon, matrices
from refseg_fast.training.recipe import Recipe

PRESENCE_WEIGHT = 0.3


def summed_loss(
    logits: Tensor, masks: Tensor, recipe: Recipe, ignored: Tensor | None = None, presence: bool = False
) -> Tensor:
    """The sum over expressions, from logits `[E,K,s,s]` and a `TrainingBatch`'s masks and ignored pixels.

    Ignoring some pixels leaves the weight of the others as it is. With `presence`, the last map is
    that logit.
    """

    def shares(squares: Tensor) -> Tensor:
        fine = squares[:, None].to(logits.dtype)
        return (F.avg_pool2d(fine, recipe.loss_stride) if fine.shape[2] > logits.shape[2] else fine) / 255

    targets = shares(masks)
    dice: Tensor | float = recipe.dice
    presence_loss: Tensor | float = 0
    if presence:
        logits, last = logits[:, :-1], logits[:, -1:, 0, 0]
        is_there = (targets.amax((2, 3)) > 0).to(logits.dtype)
        presence_loss = PRESENCE_WEIGHT * F.binary_cross_entropy_with_logits(last, is_there, reduction="sum")
        # Dice would teach the mask to stay empty when in doubt, which is that head's to decide.
        dice = recipe.dice * is_there
    counted = None if ignored is None else shares(255 - ignored)
    # A pixel that is partly ignored is judged by the rest of it.
    labels = targets if counted is None else (targets / counted.clamp(min=1e-4)).clamp(max=1)
    losses = F.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), counted, reduction="none")
    losses = losses.sum((2, 3))
    if not recipe.sum_pixels:
        losses = losses / logits[0, 0].numel()
    if recipe.dice:
        probabilities, area = logits.sigmoid(), targets.sum((2, 3))
        overlap = (probabilities * targets).sum((2, 3))
        predicted = (probabilities if counted is None else probabilities * counted).sum((2, 3))
        # With no target, the smoothing of one pixel rewards a wholly empty answer, as the scores do.
        losses = losses + dice * (1 - (2 * overlap + 1) / (predicted + area + 1))
    mask, auxiliary = losses[:, 0], losses[:, 1:]
    mask_weight = 1 - auxiliary.shape[1] * recipe.level_weight
    return mask_weight * mask.sum() + recipe.level_weight * auxiliary.sum() + presence_loss


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    decaying_layers = (nn.Conv2d, nn.Linear) if recipe.decay_linear else (nn.Conv2d,)
    decaying = {id(layer.weight) for layer in model.modules() if isinstance(layer, decaying_layers)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    pretrained = set(map(id, learned_parameters(model)))

    def groups_of(parameters: list[nn.Parameter], share: float) -> list[dict[str, Any]]:
        rate = {"lr": recipe.learning_rate * share, "share_of_rate": share}
        return [
            {"params": [p for p in parameters if id(p) in decaying], "weight_decay": recipe.weight_decay}
            | rate,
            {"params": [p for p in parameters if id(p) not in decaying], "weight_decay": 0.0} | rate,
        ]

    groups = groups_of([p for p in trained if id(p) not in pretrained], 1.0)
    # At the rate of a new head, a transformer forgets what it knew within a few steps.
    if fine_tuned := [p for p in trained if id(p) in pretrained]:
        groups += groups_of(fine_tuned, recipe.encoder_rate)
    if recipe.optimizer == "muon":
        return Muon(groups, recipe.learning_rate, [p for p in matrices(model) if id(p) not in pretrained])
    optimizer = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    return optimizer(groups, recipe.learning_rate, fused=True)
