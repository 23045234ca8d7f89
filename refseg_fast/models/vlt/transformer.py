"""VLT's post-norm transformer, with dropout on each sub-layer's output as in Vaswani et al. 2017."""

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.models.vlt.config import VLTConfig
from refseg_fast.nn.layers import call, call_on_pixels, is_plain, runs_eagerly_on_cpu
from refseg_fast.ops.inputs import follow_autocast


def _linear(layer: nn.Module, rows: Tensor) -> Tensor:
    """As a convolution only on a CPU. On a GPU that would bring TF32, which a linear layer does not have."""
    return call_on_pixels(layer, rows) if rows.is_cpu else call(layer, rows)


def _dropout(layer: nn.Dropout, rows: Tensor) -> Tensor:
    """On a CPU, torch spends 64 random bits on each value, one value at a time. This spends 16."""
    if not (layer.training and is_plain(layer, nn.Dropout) and 0 < layer.p < 1 and runs_eagerly_on_cpu(rows)):
        return layer(rows)
    bits = torch.empty(-(-rows.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: rows.numel()].view(rows.shape)
    kept = torch.ge(draws, int(layer.p * 2**16) - 2**15, out=rows.new_empty(rows.shape))
    return rows * kept.mul_(1 / (1 - layer.p))


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries, self.values, self.output = (nn.Linear(channels, channels) for _ in range(3))
        self.keys = nn.Linear(channels, channels, bias=False)

    def project(self, targets: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, `[B,heads,N,C/heads]`."""
        # Autocast would cast an input again for each layer that reads it.
        attends_to_itself = sources is targets
        (targets,) = follow_autocast(targets)
        sources = targets if attends_to_itself else follow_autocast(sources)[0]
        projected = (
            _linear(self.queries, targets),
            _linear(self.keys, sources),
            _linear(self.values, sources),
        )
        queries, keys, values = (rows.unflatten(2, (self.heads, -1)).transpose(1, 2) for rows in projected)
        return queries, keys, values

    def forward(self, targets: Tensor, sources: Tensor, source_mask: Tensor | None = None) -> Tensor:
        attended = ops.attend(*self.project(targets, sources), word_mask=source_mask)
        return _linear(self.output, attended.transpose(1, 2).flatten(2))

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
            nn.Linear(width, config.feed_forward), nn.ReLU(), nn.Linear(config.feed_forward, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + reads_memory))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, rows: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        rows = self.norms[0](rows + _dropout(self.dropout, self.attention(rows, rows, mask)))
        if self.memory_attention is not None:
            rows = self.norms[1](rows + _dropout(self.dropout, self.memory_attention(rows, memory)))
        fed = rows
        for layer in self.feed_forward if is_plain(self.feed_forward, nn.Sequential) else [self.feed_forward]:
            fed = _linear(layer, fed)
        return self.norms[-1](rows + _dropout(self.dropout, fed))


def sine_positions(grid: int, channels: int) -> Tensor:
    """Fixed 2-D positions `[grid²,channels]`: sines and cosines of the row, then of the column."""
    frequencies = 10_000 ** -(torch.arange(channels // 4) / (channels // 4))
    angles = torch.arange(grid)[:, None] * frequencies
    line = torch.cat([angles.sin(), angles.cos()], 1)
    return torch.cat([line[:, None].expand(-1, grid, -1), line[None].expand(grid, -1, -1)], 2).flatten(0, 1)
