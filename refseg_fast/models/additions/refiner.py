"""One round of refining: pool the object that the logits point to, and compare every cell with it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.models.additions.rows import matched, on_grid, pooled, ranks
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import call, call_on_pixels
from refseg_fast.nn.layout import as_image
from refseg_fast.ops.formulas import widened

# The logit and its probability, and what `_of_groups`, `_of_places` and `_of_landmark` give.
_OWN_CUES = 2 + 7 + 10 + 1


class Cells(NamedTuple):
    """What every round compares, on the fine grid of N cells."""

    learned: Tensor
    """`[E,N,C]`."""
    looks: tuple[Tensor, ...]
    """The backbone's own features at length 1, `[I,N,D]` each."""
    shares: Tensor
    centres: Tensor
    """With `shares`, the `Groups`, but for each expression."""
    places: Tensor
    """`[1,2,N]`, from -1 to 1."""
    distances: Tensor
    """`[N,N]`, between the places."""
    hints: Tensor
    """Further cues, `[E,K,N]`."""
    owned: Tensor


class Refiner(nn.Module):
    def __init__(self, channels: int, sentence_channels: int, cues: int, outputs: int) -> None:
        """`cues` counts the hints and the looks."""
        super().__init__()
        self.query = nn.Linear(channels + sentence_channels, 3 * channels)
        self.landmark = nn.Linear(sentence_channels, channels)
        self.from_cells = nn.Linear(2 * channels, channels)
        self.from_cues = nn.Linear(cues + _OWN_CUES, channels, bias=False)
        self.blocks = nn.Sequential(ConvBlock(channels, channels), ConvBlock(channels, channels))
        self.output = nn.Conv2d(channels, outputs, 1)
        nn.init.zeros_(self.output.weight)

    def forward(self, logits: Tensor, cells: Cells, sentence: Tensor) -> Tensor:
        """From `[E,1,G,G]` to what is to be added to it, `[E,outputs,G,G]`. Cues are scaled to about 1."""
        flat, learned, owned = logits.flatten(1), cells.learned, cells.owned
        weights = flat.detach().softmax(1)
        alike = [
            matched(F.normalize(pooled(weights, look, owned), dim=1), look, owned) for look in cells.looks
        ]
        own = torch.stack([flat / 4, flat.sigmoid(), *(4 * cosine - 2 for cosine in alike)], 1)
        planes = [own, *_of_groups(logits, weights, cells), *_of_places(logits, weights, cells), cells.hints]
        planes.append(_of_landmark(call(self.landmark, sentence), flat.detach().sigmoid(), cells))
        cues = torch.cat(planes, 1).to(learned.dtype).mT
        found = weights[:, None] @ learned
        gate, cue_gate, shift = call(self.query, torch.cat([found, sentence[:, None]], 2)).chunk(3, 2)
        compared = torch.cat([learned * (1 + gate), (learned - found).abs()], 2)
        rows = torch.addcmul(shift, call_on_pixels(self.from_cues, cues), 1 + cue_gate)
        features = as_image((rows + call_on_pixels(self.from_cells, compared)).relu(), logits.shape[2:])
        return widened(call(self.output, features + self.blocks(features)))


def _of_groups(logits: Tensor, weights: Tensor, cells: Cells) -> list[Tensor]:
    """What each cell's group says on the whole, and how far it lies from the object's."""
    coarse = on_grid(logits, logits.shape[2] // 2).flatten(1)
    seed = widened(pooled(weights, cells.shares, cells.owned))
    values = (coarse / 4, 2 * coarse.sigmoid(), 2 * seed / seed.amax(1, keepdim=True))
    means = torch.stack([matched(each, cells.shares, cells.owned) for each in values], 1)
    apart = 2 * _from_centre(cells.centres, weights)
    return [means, apart, apart.abs()]


def _of_places(logits: Tensor, weights: Tensor, cells: Cells) -> list[Tensor]:
    """Where each cell lies: in the image, from the object's centre, in its radii, and among candidates."""
    offsets = _from_centre(cells.places, weights)
    radii = (weights[:, None] * offsets.square()).sum(2, keepdim=True).add(1e-2).sqrt()
    reach = (offsets / radii).abs().clamp(max=6) / 3
    return [cells.places.expand_as(offsets), offsets, offsets.abs(), reach, ranks(logits.detach().sigmoid())]


def _of_landmark(query: Tensor, candidates: Tensor, cells: Cells) -> Tensor:
    """For "next to the car": each cell's distance from what the query finds, less the candidates' mean."""
    landmark = (query[:, None] @ cells.learned.mT * query.shape[1] ** -0.5).softmax(2)
    away, shares = widened(landmark @ cells.distances), F.normalize(candidates, 1, dim=1, eps=1e-3)
    return 4 * (away - (away * shares[:, None]).sum(2, keepdim=True))


def _from_centre(places: Tensor, weights: Tensor) -> Tensor:
    return places - (weights[:, None] * places).sum(2, keepdim=True)
