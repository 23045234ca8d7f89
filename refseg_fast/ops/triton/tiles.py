"""The three tile products that the attention kernels are made of, a few channels at a time.

A table is `[words, rows]` in float32, where rows are pixels or queries.

    dots:     table = words · rowsᵀ
    collect:  words = table · rows
    spread:   rows  = tableᵀ · words
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """Some rows of one sample. Those that are not `real` read as zero, whatever they hold."""

    starts: tl.tensor
    real: tl.tensor
    channels: tl.tensor


class Multiplier(NamedTuple):
    """A table in the dtype of a product, and the `scale` that restores the product's rows."""

    table: tl.tensor
    scale: tl.tensor


@triton.jit
def real_words(mask: tl.tensor, batch: tl.tensor, word: tl.tensor, words: tl.tensor) -> tl.tensor:
    """`mask` is `[B,T]`, or None if every word is real."""
    real = word < words
    if mask is not None:
        real &= tl.load(mask + batch * words + word, real, other=0) != 0
    return real


@triton.jit
def tile_of(
    data: tl.tensor,
    sample: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    channels: tl.constexpr,
) -> Tile:
    """Of `[samples, rows, channels]`. `sample` is 64 bits wide."""
    return Tile(data + (sample * rows + row) * channels, real, channels)


@triton.jit
def table_offsets(
    batch: tl.tensor, word: tl.tensor, words: tl.tensor, pixel: tl.tensor, pixels: tl.tensor
) -> tl.tensor:
    """Where a table lies in a contiguous `[B,T,N]` tensor."""
    return ((batch * words + word) * pixels)[:, None] + pixel[None, :]


@triton.jit
def scan_position(words: tl.tensor, parts: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """This program's sample, its part of the sample's pixels, and its words."""
    # Programs that read the same pixels for other words are neighbours, and so share them in L2.
    blocks = (words + plan.words - 1) // plan.words
    program = tl.program_id(0)
    word = program % blocks * plan.words + tl.arange(0, plan.words)
    return (program // blocks // parts).to(tl.int64), program // blocks % parts, word


@triton.jit
def row_range(rows: tl.tensor, parts: tl.tensor, part: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """A part's first row, its end, and the step that cuts it into tiles of even height."""
    length = (rows + parts - 1) // parts
    tiles = (length + plan.rows - 1) // plan.rows
    return part * length, tl.minimum(part * length + length, rows), (length + tiles - 1) // tiles


@triton.jit
def next_rows(start: tl.tensor, step: tl.tensor, end: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    row = start + tl.arange(0, plan.rows)
    return row, row < tl.minimum(start + step, end)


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
def multiplier_of(table: tl.tensor, other: Tile) -> Multiplier:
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
    return Multiplier(table.to(dtype), scale)


@triton.jit
def product(multiplier: Multiplier, values: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(multiplier.table, values, input_precision=plan.precision) * multiplier.scale[:, None]


@triton.jit
def dots(words: Tile, rows: Tile, plan: tl.constexpr) -> tl.tensor:
    """Goes from the last channels to the first, so that `collect` begins with what is freshest in L2."""
    # Transposed, since sm_90's wide products need 64 rows on the left.
    table = tl.full([plan.rows, plan.words], 0, tl.float32)
    steps = (rows.channels + plan.channels - 1) // plan.channels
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
    multiplier, earlier = multiplier_of(table, rows), earlier_sums(sums, later)
    # Naming the stages prefetches the old sums too, not only the product's operands.
    for start in tl.range(0, sums.channels, plan.channels, num_stages=plan.stages):
        total = product(multiplier, load(rows, start, plan), plan)
        store(sums, start, total + load(earlier, start, plan) * keep)
