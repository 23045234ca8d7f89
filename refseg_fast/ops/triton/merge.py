"""Adds up the partial sums of a sample's programs, in a fixed order.

The buffer is float32 `[samples, parts, T, channels]`. A padded word's rows are never written or read.
"""

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.arguments import AlignedFloats, Count, Mask, Rows, ceil_div
from refseg_fast.ops.triton.launch import Launcher, kernel
from refseg_fast.ops.triton.tiles import Tile, load, real_words


@triton.jit
def sums_of(
    buffer: tl.tensor,
    slot: tl.tensor,
    word: tl.tensor,
    real: tl.tensor,
    words: tl.tensor,
    channels: tl.tensor,
) -> Tile:
    """The partial sums in a `slot`, which is sample · parts + part."""
    return Tile(buffer + (slot * words + word) * channels, real, channels)


@triton.jit
def merge_share(mask: Mask, result: Rows, plan: tl.constexpr) -> tl.tuple:
    """This program's sample and word, which block of channels it has, and of how many."""
    blocks = (result.channels + plan.channels - 1) // plan.channels
    program = tl.program_id(0)
    line = program // blocks
    return (line // mask.words).to(tl.int64), line % mask.words, program % blocks, blocks


@triton.jit
def store_merged(
    result: Rows, line: tl.tensor, start: tl.tensor, total: tl.tensor, plan: tl.constexpr
) -> None:
    """Sums `total` over its rows into one `line` of a contiguous result."""
    channel = start + tl.arange(0, plan.channels)
    tl.store(result.data + line * result.channels + channel, tl.sum(total, 0), channel < result.channels)


@kernel("merge")
def _merge(
    result: Rows, buffer: AlignedFloats, mask: Mask, heads: Count, parts: Count, plan: tl.constexpr
) -> None:
    sample, word, block, _blocks = merge_share(mask, result, plan)
    real = real_words(mask, sample // heads, word)
    total = tl.full([plan.rows, plan.channels], 0, tl.float32)
    for first in range(0, parts, plan.rows):
        part = first + tl.arange(0, plan.rows)
        sums = sums_of(
            buffer, sample * parts + part, word, real & (part < parts), mask.words, result.channels
        )
        total += load(sums, block * plan.channels, plan)
    store_merged(result, sample * mask.words + word, block * plan.channels, total, plan)


def merge_programs(launcher: Launcher, buffer: Tensor) -> int:
    samples, _, words, channels = buffer.shape
    return samples * words * ceil_div(channels, launcher.plans.merge.channels)


def merge(launcher: Launcher, result: Rows, buffer: Tensor, mask: Mask, heads: int = 1) -> None:
    if result.channels:
        launcher.run(_merge, merge_programs(launcher, buffer), result, buffer, mask, heads, buffer.shape[1])
