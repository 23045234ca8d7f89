"""The loss and its optimizer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.training.recipe import Recipe


def summed_loss(logits: Tensor, masks: Tensor, recipe: Recipe) -> Tensor:
    """The sum over expressions, from logits `[E,K,s,s]` and masks `[E,S,S]` that run from 0 to 255."""
    targets = (masks[:, None] / 255).to(logits.dtype)
    if recipe.loss_stride > 1:
        targets = F.avg_pool2d(targets, recipe.loss_stride)
    targets = targets.expand_as(logits)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum((2, 3))
    if not recipe.sum_pixels:
        losses = losses / logits[0, 0].numel()
    if recipe.dice:
        probabilities = logits.sigmoid()
        overlap, total = (
            (probabilities * targets).sum((2, 3)),
            probabilities.sum((2, 3)) + targets[:, :1].sum((2, 3)),
        )
        losses = losses + recipe.dice * (1 - (2 * overlap + 1) / (total + 1))
    mask, auxiliary = losses[:, 0], losses[:, 1:]
    mask_weight = 1 - auxiliary.shape[1] * recipe.level_weight
    return mask_weight * mask.sum() + recipe.level_weight * auxiliary.sum()


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    decaying_layers = (nn.Conv2d, nn.Linear) if recipe.decay_linear else (nn.Conv2d,)
    decaying = {id(layer.weight) for layer in model.modules() if isinstance(layer, decaying_layers)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if id(p) in decaying], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if id(p) not in decaying], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    return optimizer(groups, recipe.learning_rate, fused=True)
