"""VLT's post-norm transformer, with dropout on each sub-layer's output as in Vaswani et al. 2017."""

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.models.vlt.config import VLTConfig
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

    def project(self, targets: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, `[B,heads,N,C/heads]`."""
        projected = (self.queries(targets), self.keys(sources), self.values(sources))
        queries, keys, values = (rows.unflatten(2, (self.heads, -1)).transpose(1, 2) for rows in projected)
        return queries, keys, values

    def forward(self, targets: Tensor, sources: Tensor, source_mask: Tensor | None = None) -> Tensor:
        attended = ops.attend(*self.project(targets, sources), word_mask=source_mask)
        return self.output(attended.transpose(1, 2).flatten(2))

    def self_weights(self, rows: Tensor) -> Tensor:
        """The self-attention `[B,N,N]`, averaged over the heads."""
        queries, keys = self.project(rows, rows)[:2]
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
