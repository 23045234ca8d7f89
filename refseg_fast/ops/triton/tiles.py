"""The three tile products that every operator is made of, a few channels at a time.

A table is `[words, rows]` in float32, where rows are pixels or queries.

    dots:     table = words · rowsᵀ
    collect:  words = table · rows
    spread:   rows  = tableᵀ · words
"""

from typing import NamedTuple

import triton
import triton.language as tl

from refseg_fast.ops.triton.arguments import Mask, Rows, Split


class Tile(NamedTuple):
    """Some rows of one sample. Those that are not `real` read as zero, whatever they hold."""

    starts: tl.tensor
    real: tl.tensor
    channels: tl.tensor


class Factor(NamedTuple):
    """A table in the dtype of a product, and the `scale` that restores the product's rows."""

    table: tl.tensor
    scale: tl.tensor


@triton.jit
def real_words(mask: Mask, batch: tl.tensor, word: tl.tensor) -> tl.tensor:
    inside = word < mask.words
    places = mask.data + batch * mask.batch_stride + word.to(tl.int64) * mask.word_stride
    return inside & (tl.load(places, inside & (mask.given != 0), other=1) != 0)


@triton.jit
def tile_of(rows: Rows, batch: tl.tensor, head: tl.tensor, row: tl.tensor, real: tl.tensor) -> Tile:
    sample = rows.data + batch * rows.batch_stride + head * rows.head_stride
    return Tile(sample + row.to(tl.int64) * rows.row_stride, real, rows.channels)


@triton.jit
def table_offsets(
    batch: tl.tensor, word: tl.tensor, words: tl.tensor, pixel: tl.tensor, pixels: tl.tensor
) -> tl.tensor:
    """Where a table lies in a contiguous `[B,T,N]` tensor."""
    return ((batch * words + word) * pixels)[:, None] + pixel[None, :]


@triton.jit
def scan_share(mask: Mask, split: Split, plan: tl.constexpr) -> tl.tuple:
    """This program's sample, its part of the sample's pixels, and its words."""
    # Programs that read the same pixels for other words are neighbours, and so share them in L2.
    blocks = (mask.words + plan.words - 1) // plan.words
    program = tl.program_id(0)
    word = program % blocks * plan.words + tl.arange(0, plan.words)
    return (program // blocks // split.parts).to(tl.int64), program // blocks % split.parts, word


@triton.jit
def row_range(split: Split, part: tl.tensor) -> tl.tuple:
    first = part * split.length
    return first, tl.minimum(first + split.length, split.rows)


@triton.jit
def next_rows(split: Split, start: tl.tensor, end: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    row = start + tl.arange(0, plan.rows)
    return row, row < tl.minimum(start + split.step, end)


@triton.jit
def load(tile: Tile, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    channel = start + tl.arange(0, plan.channels)[None, :]
    return tl.load(tile.starts[:, None] + channel, tile.real[:, None] & (channel < tile.channels), other=0.0)


@triton.jit
def load_transposed(tile: Tile, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """A load of its own, as Triton does not prefetch one that feeds two products in different layouts."""
    channel = start + tl.arange(0, plan.channels)[:, None]
    return tl.load(tile.starts[None, :] + channel, tile.real[None, :] & (channel < tile.channels), other=0.0)


@triton.jit
def store(tile: Tile, start: tl.tensor, values: tl.tensor) -> None:
    channel = start + tl.arange(0, values.shape[1])[None, :]
    tl.store(tile.starts[:, None] + channel, values, tile.real[:, None] & (channel < tile.channels))


@triton.jit
def factor_of(table: tl.tensor, other: Tile) -> Factor:
    """Prepares `table` to multiply `other` from the left.

    Attention over thousands of pixels, and its gradient, are below float16's range, so there each row is
    first divided by its largest value.
    """
    dtype: tl.constexpr = other.starts.dtype.element_ty
    if dtype == tl.float16:
        scale = tl.maximum(tl.max(tl.abs(table), 1), 1e-30)
        table *= (1 / scale)[:, None]
    else:
        scale = tl.full([table.shape[0]], 1, tl.float32)
    return Factor(table.to(dtype), scale)


@triton.jit
def product(factor: Factor, values: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(factor.table, values, input_precision=plan.precision) * factor.scale[:, None]


@triton.jit
def dots(words: Tile, rows: Tile, plan: tl.constexpr) -> tl.tensor:
    """Goes from the last channels to the first, so that `collect` begins with what is freshest in L2."""
    # Transposed, since sm_90's wide products need 64 rows on the left.
    table = tl.full([plan.rows, plan.words], 0, tl.float32)
    steps = (tl.minimum(words.channels, rows.channels) + plan.channels - 1) // plan.channels
    for step in range(steps):
        start = (steps - 1 - step) * plan.channels
        left, right = load(rows, start, plan), load_transposed(words, start, plan)
        table = tl.dot(left, right, table, input_precision=plan.precision)
    return tl.trans(table)


@triton.jit
def earlier_sums(sums: Tile, later: tl.tensor) -> Tile:
    """What this program's earlier tiles left in `sums`, or zeros if there were none."""
    # Another thread may have stored what this one is about to load.
    tl.debug_barrier()
    return Tile(sums.starts, sums.real & later, sums.channels)


@triton.jit
def collect(
    table: tl.tensor, rows: Tile, sums: Tile, later: tl.tensor, keep: tl.tensor, plan: tl.constexpr
) -> None:
    """sums = table · rows, plus `keep` times their old value if this is a `later` tile.

    All the channels' sums fit neither registers nor shared memory, so they live in the program's own
    part of a buffer.
    """
    factor, earlier = factor_of(table, rows), earlier_sums(sums, later)
    # Naming the stages prefetches the old sums too, not only the product's operands.
    for start in tl.range(0, sums.channels, plan.channels, num_stages=plan.stages):
        total = product(factor, load(rows, start, plan), plan)
        store(sums, start, total + load(earlier, start, plan) * keep)
