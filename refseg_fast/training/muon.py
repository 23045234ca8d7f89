"""Muon (Jordan et al. 2024) for a model's matrices, and AdamW for the rest, as one optimizer.

torch's own Muon takes no convolutions and has no partner for the other parameters. It also works on one
matrix at a time, which takes longer than a small model's whole step.
"""

import collections
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast._torch_private import copy_together

MOMENTUM = 0.95
# Five steps of this quintic bring all singular values near 1.
_STEPS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.775, 2.0315
# AdamW's updates have about this root mean square, so both can share a learning rate (Liu et al. 2025).
_ADAM_SIZE = 0.2
# Narrower layers read or write a few single quantities, which should not all move alike.
LEAST_SIDE = 16


def matrices(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that suit Muon."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.RNNBase))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() > 1)
    return [weight for weight in weights if min(_shape(weight)) >= LEAST_SIDE]


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], rate: float, matrices: Collection[Tensor]) -> None:
        super().__init__(groups, rate, fused=True)
        self.matrices = set(matrices)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {weight: weight.grad for weight in self.matrices if weight.grad is not None}
        for weight in gradients:
            weight.grad = None  # So AdamW leaves it alone.
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        for group in self.param_groups:
            alike = collections.defaultdict(list)
            for weight in filter(gradients.__contains__, group["params"]):
                alike[_shape(weight)].append(weight)
            for weights in alike.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], rate: Tensor | float, decay: float) -> None:
        """For weights of one shape."""
        for weight in weights:
            if not self.state[weight]:
                # AdamW expects a step in every state that it loads.
                self.state[weight] = {"step": weight.new_zeros(()), "momentum": torch.zeros_like(weight)}
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradient = torch.stack([weight.grad.flatten(1) for weight in weights])
        share: Any = 1 - MOMENTUM
        # In float16, the gradient scaler leaves it to a fused optimizer to unscale, and to skip an overflow.
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient /= scale
        if (overflowed := getattr(self, "found_inf", None)) is not None:
            gradient, share, rate = (
                gradient.nan_to_num(0, 0, 0),
                share * (overflowed == 0),
                rate * (overflowed == 0),
            )
        momentum = torch.stack([each.flatten(1) for each in momenta]).lerp_(gradient, share)
        change = _orthogonal(gradient.lerp_(momentum, MOMENTUM)) * (
            _ADAM_SIZE * max(gradient.shape[1:]) ** 0.5
        )
        updated = torch.stack([weight.flatten(1) for weight in weights]) * (1 - rate * decay) - rate * change
        for targets, values in ((momenta, momentum), (weights, updated)):
            copy_together(
                targets, [value.view(t.shape) for value, t in zip(values.contiguous(), targets, strict=True)]
            )


def _shape(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], weight.shape[1:].numel()


def _orthogonal(batch: Tensor) -> Tensor:
    if batch.shape[1] > batch.shape[2]:
        return _orthogonal(batch.mT).mT
    batch = batch / batch.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(_STEPS):
        gram = batch @ batch.mT
        batch = torch.baddbmm(
            batch, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), batch, beta=_LINEAR
        )
    return batch
