"""Adds up the partial sums of a sample's programs, in a fixed order.

The buffer is float32 `[samples, parts, T, channels]`. A padded word's rows are never written or read.
"""

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch, plans_of
from refseg_fast.ops.triton.tiles import load, real_words, tile_of


@triton.jit
def merge_position(words: tl.tensor, channels: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    """This program's sample and word, which block of channels it has, and of how many."""
    blocks: tl.constexpr = (channels + plan.channels - 1) // plan.channels
    line = tl.program_id(0) // blocks
    return (line // words).to(tl.int64), line % words, tl.program_id(0) % blocks, blocks


@triton.jit
def store_merged(
    result: tl.tensor, line: tl.tensor, start: tl.tensor, total: tl.tensor, channels: tl.constexpr
) -> None:
    """Sums `total` over its rows into one `line` of the result."""
    channel = start + tl.arange(0, total.shape[1])
    tl.store(result + line * channels + channel, tl.sum(total, 0), channel < channels)


@kernel
def _merge(
    result: tl.tensor,
    buffer: tl.tensor,
    mask: tl.tensor,
    words: Count,
    heads: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    sample, word, block, _blocks = merge_position(words, channels, plan)
    real = real_words(mask, sample // heads, word, words)
    total = tl.full([plan.rows, plan.channels], 0, tl.float32)
    for first in range(0, parts, plan.rows):
        part = first + tl.arange(0, plan.rows)
        sums = tile_of(buffer, sample * parts + part, words, word, real & (part < parts), channels)
        total += load(sums, block * plan.channels, plan)
    store_merged(result, sample * words + word, block * plan.channels, total, channels)


def merge_programs(result: Tensor) -> int:
    return result.shape[:-1].numel() * ceil_div(result.shape[-1], plans_of(result).merge.channels)


def merge(result: Tensor, buffer: Tensor, mask: Tensor | None, heads: int = 1) -> None:
    _, parts, words, channels = buffer.shape
    if channels:
        arguments = (result, buffer, mask, words, heads, parts, channels)
        launch(_merge, merge_programs(result), plans_of(result).merge, *arguments)
