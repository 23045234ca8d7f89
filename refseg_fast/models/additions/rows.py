"""Products of each expression with its own image's rows, and rows on another grid.

Every image meets every expression, and the right pairs are kept. That costs less than to copy an image's
wide rows for each of its expressions, and no shape depends on the data.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.nn.layout import as_rows
from refseg_fast.ops.formulas import without_autocast


def ownership(image_index: Tensor, like: Tensor) -> Tensor:
    """bool `[I,E,1]`: whether an expression is about an image."""
    return (torch.arange(like.shape[0], device=like.device)[:, None] == image_index)[:, :, None]


def matched(vectors: Tensor, rows: Tensor, owned: Tensor) -> Tensor:
    """From `[E,C]` and `[I,N,C]` to the dot products `[E,N]`."""
    return ((vectors @ rows.mT) * owned).sum(0)


def pooled(weights: Tensor, rows: Tensor, owned: Tensor) -> Tensor:
    """From `[E,N]` and `[I,N,C]` to the weighted sums `[E,C]`."""
    return matched(weights, rows.mT, owned)


def on_grid(maps: Tensor, grid: int) -> Tensor:
    """`[B,C,H,W]`, averaged down or interpolated up."""
    side = maps.shape[-1]
    if side == grid:
        return maps
    if side % grid == 0:
        return F.avg_pool2d(maps, side // grid)
    if side > grid:
        return F.adaptive_avg_pool2d(maps, grid)
    with without_autocast(maps):
        return F.interpolate(maps, (grid, grid), mode="bilinear")


def unit_rows(level: Tensor, grid: int) -> Tensor:
    """`[I,grid²,C]`, each of length 1."""
    rows = as_rows(on_grid(level, grid))
    return rows * rows.norm(dim=2, keepdim=True).clamp_min(1e-3).reciprocal().to(rows.dtype)


def ranks(weights: Tensor) -> Tensor:
    """From `[E,1,G,G]` to `[E,2,G²]`: the weight above each cell less that below, and so for left and right.

    "The left dog" is left of the other dogs, wherever in the image they are.
    """
    shares = weights / weights.sum((2, 3), keepdim=True).clamp_min(1e-3)
    down, across = shares.sum(3, keepdim=True), shares.sum(2, keepdim=True)
    planes = (2 * down.cumsum(2) - down - 1, 2 * across.cumsum(3) - across - 1)
    return torch.cat([plane.expand_as(weights) for plane in planes], 1).flatten(2)
