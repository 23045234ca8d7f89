"""VLT's post-norm transformer, with dropout on each sub-layer's output as in Vaswani et al. 2017."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.models.config import VLTConfig
from refseg_fast.nn.layout import project


class PixelLinear(nn.Linear):
    """A linear layer over `[B,N,C]`, on the faster library."""

    def forward(self, rows: Tensor) -> Tensor:
        return project(rows, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries, self.values, self.output = (PixelLinear(channels, channels) for _ in range(3))
        self.keys = PixelLinear(channels, channels, bias=False)

    def _split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def forward(self, targets: Tensor, sources: Tensor, source_mask: Tensor | None = None) -> Tensor:
        projected = map(self._split, (self.queries(targets), self.keys(sources), self.values(sources)))
        mask = None if source_mask is None else source_mask[:, None, None]
        return self.output(F.scaled_dot_product_attention(*projected, mask).transpose(1, 2).flatten(2))  # type: ignore[call-arg,misc]

    def self_weights(self, rows: Tensor) -> Tensor:
        """The self-attention `[B,N,N]`, averaged over the heads."""
        queries, keys = self._split(self.queries(rows)), self._split(self.keys(rows))
        return (queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1).mean(1)


class Layer(nn.Module):
    """An encoder layer, or with `reads_memory` a decoder layer."""

    def __init__(self, config: VLTConfig, *, reads_memory: bool) -> None:
        super().__init__()
        width = config.channels
        self.attention = Attention(width, config.heads)
        self.memory_attention = Attention(width, config.heads) if reads_memory else None
        self.feed_forward = nn.Sequential(
            PixelLinear(width, config.feed_forward), nn.ReLU(), PixelLinear(config.feed_forward, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + reads_memory))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, rows: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        rows = self.norms[0](rows + self.dropout(self.attention(rows, rows, mask)))
        if self.memory_attention is not None:
            rows = self.norms[1](rows + self.dropout(self.memory_attention(rows, memory)))
        return self.norms[-1](rows + self.dropout(self.feed_forward(rows)))


def sine_positions(grid: int, channels: int) -> Tensor:
    """Fixed 2-D positions `[grid²,channels]`: sines and cosines of the row, then of the column."""
    frequencies = 10_000 ** -(torch.arange(channels // 4) / (channels // 4))
    angles = torch.arange(grid)[:, None] * frequencies
    line = torch.cat([angles.sin(), angles.cos()], 1)
    return torch.cat([line[:, None].expand(-1, grid, -1), line[None].expand(grid, -1, -1)], 2).flatten(0, 1)
