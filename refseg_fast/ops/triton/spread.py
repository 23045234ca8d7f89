"""Pixels = tableᵀ · words: distribute's result, and gather's gradient for the pixels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import ceil_div, processors
from refseg_fast.ops.triton.plans import MOST_WORDS, Plan
from refseg_fast.ops.triton.tiles import Multiplier, Tile, load, multiplier_of, product, real_words, tile_of

_MOST_WORDS = tl.constexpr(MOST_WORDS)
# Enough to share the work evenly, and for one program to write while another prepares its tables.
_PROGRAMS_PER_PROCESSOR = 4


class Source(NamedTuple):
    """What a tile of pixels is spread from: a block of words and, in a long sentence, the other block."""

    multiplier: Multiplier
    words: Tile
    other_multiplier: Multiplier
    other_words: Tile
    has_other: tl.tensor


@triton.jit
def _word_block(
    table: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    batch: tl.tensor,
    word: tl.tensor,
    words: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    target: Tile,
) -> tl.tuple:
    tile = tile_of(rows, batch, words, word, real_words(mask, batch, word, words), target.channels)
    places = table + ((batch * words + word) * pixels)[None, :] + pixel[:, None]
    return multiplier_of(tl.load(places, target.real[:, None] & tile.real[None, :], other=0.0), tile), tile


@triton.jit
def source_of(
    table: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    batch: tl.tensor,
    words: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    target: Tile,
    plan: tl.constexpr,
) -> Source:
    """For the pixels of `target`, from a float32 `[B,T,N]` table and `[B,T,C]` rows."""
    tl.static_assert(2 * plan.words >= _MOST_WORDS)
    word = tl.arange(0, plan.words)
    first, first_words = _word_block(table, rows, mask, batch, word, words, pixel, pixels, target)
    word += plan.words
    other, other_words = _word_block(table, rows, mask, batch, word, words, pixel, pixels, target)
    return Source(first, first_words, other, other_words, words > plan.words)


@triton.jit
def spread(source: Source, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`[pixels, channels]` in float32."""
    total = product(source.multiplier, load(source.words, start, plan), plan)
    # A loop over blocks of words would stop the caller's loop from prefetching.
    if source.has_other:
        total += product(source.other_multiplier, load(source.other_words, start, plan), plan)
    return total


@triton.jit
def spread_position(pixels: tl.tensor, parts: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """This program's sample and pixels, and its first channel. It takes one step in every `parts`."""
    tiles = (pixels + plan.rows - 1) // plan.rows
    part, tile = tl.program_id(0) % parts, tl.program_id(0) // parts
    pixel = tile % tiles * plan.rows + tl.arange(0, plan.rows)
    return (tile // tiles).to(tl.int64), pixel, part * plan.channels


def spread_programs(words: Tensor, pixels: int, plan: Plan) -> tuple[int, int]:
    """How many programs in all, and how many share a tile's channels, which fills the chip at batch 1."""
    batch, _, channels = words.shape
    tiles = batch * ceil_div(pixels, plan.rows)
    wanted = _PROGRAMS_PER_PROCESSOR * processors(words)
    parts = min(ceil_div(wanted, tiles), ceil_div(channels, plan.channels))
    return tiles * parts, parts
