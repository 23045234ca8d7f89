"""The loss and its optimizer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.training.recipe import Recipe


def summed_loss(logits: Tensor, masks: Tensor, recipe: Recipe, ignored: Tensor | None = None) -> Tensor:
    """The sum over expressions, from logits `[E,K,s,s]` and a `TrainingBatch`'s masks and ignored pixels.

    Ignoring some pixels leaves the weight of the others as it is.
    """

    def shares(squares: Tensor) -> Tensor:
        fine = squares[:, None].to(logits.dtype)
        return (F.avg_pool2d(fine, recipe.loss_stride) if recipe.loss_stride > 1 else fine) / 255

    targets = shares(masks)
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
        losses = losses + recipe.dice * (1 - (2 * overlap + 1) / (predicted + area + 1))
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
