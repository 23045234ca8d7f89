"""Which cells belong to one object, whatever the phrase. Without it, two dogs blur into one."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from refseg_fast.models.additions.rows import on_grid
from refseg_fast.nn.layers import call
from refseg_fast.nn.layout import as_rows
from refseg_fast.ops.formulas import widened, without_autocast
from refseg_fast.ops.inputs import follow_autocast

DIMENSIONS = 16
# At the start, a group is a cell's neighbourhood: places weigh more than what is yet to be learned.
PLACE_SCALE, LEARNED_SCALE = 3, 0.25


class Groups(NamedTuple):
    shares: Tensor
    """`[I,N,N/4]`: how much of each fine cell's object lies in each of the head's cells."""
    centres: Tensor
    """`[I,2,N]`: where each fine cell's object lies."""


class Grouping(nn.Module):
    """Maps each cell to a point. Cells whose points lie close together form a group."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.points = nn.Conv2d(channels, DIMENSIONS, 1)

    def forward(self, features: Tensor, places: Tensor) -> Groups:
        """From `[I,C,G,G]` and the cells' places `[1,2,G,G]`."""
        learned, grid = widened(call(self.points, features)) * LEARNED_SCALE, features.shape[2] // 2
        points = torch.cat([learned[:, :2] + PLACE_SCALE * places, learned[:, 2:]], 1)
        # Squared distances are differences of large numbers. A row's own length is the same for all targets.
        with without_autocast(points):
            targets = as_rows(on_grid(points, grid))
            nearness = torch.baddbmm(-targets.square().sum(2)[:, None], as_rows(points), targets.mT, alpha=2)
            shares = nearness.softmax(2)
            centres = (shares @ as_rows(on_grid(places, grid))).mT
        return Groups(follow_autocast(shares)[0], centres)
