"""Resizing, for both models."""

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_logits(logits: Tensor, size: int) -> Tensor:
    # The loss wants float32 under autocast, and resizing a few channels is faster with channels first.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    return F.interpolate(logits, (size, size), mode="bilinear")


def to_grid(maps: Tensor, grid: int) -> Tensor:
    if maps.shape[-1] > grid:
        return F.adaptive_avg_pool2d(maps, grid)
    if maps.shape[-1] < grid:
        return F.interpolate(maps, grid, mode="bilinear")
    return maps
