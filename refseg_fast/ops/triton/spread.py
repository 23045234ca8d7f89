"""Pixels = tableᵀ · words: distribute's result, and gather's gradient for the pixels."""

from typing import NamedTuple

import triton
import triton.language as tl

from refseg_fast.ops.triton.arguments import Mask, Rows, ceil_div
from refseg_fast.ops.triton.launch import Launcher
from refseg_fast.ops.triton.plans import MOST_WORDS
from refseg_fast.ops.triton.tiles import Factor, Tile, factor_of, load, product, real_words, tile_of

_MOST_WORDS = tl.constexpr(MOST_WORDS)
# Enough to share the work evenly, and for one program to write while another prepares its tables.
_PROGRAMS_PER_PROCESSOR = 4


class Source(NamedTuple):
    """What a tile of pixels is spread from: a block of words and, in a long sentence, the other block."""

    factor: Factor
    words: Tile
    other_factor: Factor
    other_words: Tile
    has_other: tl.tensor


@triton.jit
def _word_block(
    table: tl.tensor,
    rows: Rows,
    mask: Mask,
    batch: tl.tensor,
    word: tl.tensor,
    pixel: tl.tensor,
    inside: tl.tensor,
    pixels: tl.tensor,
) -> tl.tuple:
    words = tile_of(rows, batch, 0, word, real_words(mask, batch, word))
    places = table + ((batch * mask.words + word) * pixels)[None, :] + pixel[:, None]
    return factor_of(tl.load(places, inside[:, None] & words.real[None, :], other=0.0), words), words


@triton.jit
def source_of(
    table: tl.tensor,
    rows: Rows,
    mask: Mask,
    batch: tl.tensor,
    pixel: tl.tensor,
    inside: tl.tensor,
    pixels: tl.tensor,
    plan: tl.constexpr,
) -> Source:
    """From a contiguous float32 `[B,T,N]` table and `[B,T,C]` rows."""
    tl.static_assert(2 * plan.words >= _MOST_WORDS)
    word = tl.arange(0, plan.words)
    factor, words = _word_block(table, rows, mask, batch, word, pixel, inside, pixels)
    other_factor, other_words = _word_block(
        table, rows, mask, batch, word + plan.words, pixel, inside, pixels
    )
    return Source(factor, words, other_factor, other_words, mask.words > plan.words)


@triton.jit
def spread(source: Source, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`[pixels, channels]` in float32."""
    total = product(source.factor, load(source.words, start, plan), plan)
    # A loop over blocks of words would stop the caller's loop from prefetching.
    if source.has_other:
        total += product(source.other_factor, load(source.other_words, start, plan), plan)
    return total


@triton.jit
def spread_share(pixels: tl.tensor, parts: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """This program's sample and pixels, and its first channel. It takes one step in every `parts`."""
    tiles = (pixels + plan.rows - 1) // plan.rows
    part, tile = tl.program_id(0) % parts, tl.program_id(0) // parts
    pixel = tile % tiles * plan.rows + tl.arange(0, plan.rows)
    return (tile // tiles).to(tl.int64), pixel, part * plan.channels


def spread_programs(launcher: Launcher, batch: int, pixels: int, channels: int) -> tuple[int, int]:
    """How many programs in all, and how many share a tile's channels, which fills the chip at batch 1."""
    plan = launcher.plans.spread
    tiles = batch * ceil_div(pixels, plan.rows)
    wanted = _PROGRAMS_PER_PROCESSOR * launcher.card.processors
    parts = min(ceil_div(wanted, tiles), ceil_div(channels, plan.channels))
    return tiles * parts, parts
