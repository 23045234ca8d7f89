"""LSCM Eq. 1-3. Each way, a scan reads a tile of pixels for its dots, then again from L2 to collect it."""

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.arguments import (
    AlignedFloats,
    Count,
    Floats,
    Mask,
    Number,
    Rows,
    Split,
    new_floats,
    new_rows,
    read_gradient,
    read_rows,
    result_of,
)
from refseg_fast.ops.triton.launch import kernel, launcher_for
from refseg_fast.ops.triton.merge import merge, merge_programs, merge_share, store_merged, sums_of
from refseg_fast.ops.triton.spread import source_of, spread, spread_programs, spread_share
from refseg_fast.ops.triton.tiles import (
    collect,
    dots,
    load,
    next_rows,
    real_words,
    row_range,
    scan_share,
    store,
    table_offsets,
    tile_of,
)

# Finite, so that the difference of two peaks is never NaN.
_LOWEST = tl.constexpr(-3.4e38)


@kernel("gather_scan")
def _gather_scan(
    attention: Floats,
    buffer: AlignedFloats,
    softmaxes: Floats,
    words: Rows,
    pixels: Rows,
    mask: Mask,
    split: Split,
    scale: Number,
    plan: tl.constexpr,
) -> None:
    """Leaves raw scores in `attention`, and this part's peak, Σ exp(score - peak) and unnormalised nodes."""
    batch, part, word = scan_share(mask, split, plan)
    real = real_words(mask, batch, word)
    word_tile = tile_of(words, batch, 0, word, real)
    sums = sums_of(buffer, batch * split.parts + part, word, real, mask.words, words.channels)
    peak = tl.full([plan.words], _LOWEST, tl.float32)
    total = tl.full([plan.words], 0, tl.float32)
    first, end = row_range(split, part)
    for start in range(first, end, split.step):
        pixel, inside = next_rows(split, start, end, plan)
        pixel_tile = tile_of(pixels, batch, 0, pixel, inside)
        scores = tl.where(inside[None, :], dots(word_tile, pixel_tile, plan) * scale, -float("inf"))
        places = attention + table_offsets(batch, word, mask.words, pixel, split.rows)
        tl.store(places, scores, real[:, None] & inside[None, :])
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        terms, shrink = tl.exp(scores - next_peak[:, None]), tl.exp(peak - next_peak)
        peak, total = next_peak, total * shrink + tl.sum(terms, 1)
        collect(terms, pixel_tile, sums, start > first, shrink[:, None], plan)
    pairs = softmaxes + ((batch * mask.words + word) * split.parts + part) * 2
    tl.store(pairs, peak, real)
    tl.store(pairs + 1, total, real)


@triton.jit
def _whole_softmax(pairs: tl.tensor, parts: tl.tensor, real: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """A word's peak and Σ exp(score - peak), from those of its parts."""
    peaks = tl.full([width], _LOWEST, tl.float32)
    totals = tl.full([width], 0, tl.float32)
    for first in range(0, parts, width):
        part = first + tl.arange(0, width)
        its_peak = tl.load(pairs + 2 * part, real & (part < parts), other=_LOWEST)
        its_total = tl.load(pairs + 2 * part + 1, real & (part < parts), other=0.0)
        higher = tl.maximum(peaks, its_peak)
        peaks, totals = higher, totals * tl.exp(peaks - higher) + its_total * tl.exp(its_peak - higher)
    peak = tl.max(peaks, 0)
    return peak, tl.where(real, tl.sum(totals * tl.exp(peaks - peak), 0), 1.0)


@kernel("merge")
def _gather_finish(
    nodes: Rows,
    attention: Floats,
    buffer: AlignedFloats,
    softmaxes: Floats,
    mask: Mask,
    split: Split,
    plan: tl.constexpr,
) -> None:
    """Merges a word's nodes, and turns its scores into attention. Its programs share both."""
    batch, word, block, blocks = merge_share(mask, nodes, plan)
    real, line = real_words(mask, batch, word), batch * mask.words + word
    pairs = softmaxes + line * split.parts * 2
    peak, total = _whole_softmax(pairs, split.parts, real, plan.channels)

    merged = tl.full([plan.rows, plan.channels], 0, tl.float32)
    for first in range(0, split.parts, plan.rows):
        part = first + tl.arange(0, plan.rows)
        present = real & (part < split.parts)
        share = tl.exp(tl.load(pairs + 2 * part, present, other=_LOWEST) - peak) / total
        sums = sums_of(buffer, batch * split.parts + part, word, present, mask.words, nodes.channels)
        merged += load(sums, block * plan.channels, plan) * share[:, None]
    store_merged(nodes, line, block * plan.channels, merged, plan)

    for start in range(block * plan.channels, split.rows, blocks * plan.channels):
        pixel = start + tl.arange(0, plan.channels)
        places = attention + line * split.rows + pixel
        scores = tl.load(places, real & (pixel < split.rows), other=-float("inf"))
        tl.store(places, tl.exp(scores - peak) / total, pixel < split.rows)


@triton.jit
def _row_dot(left: tl.tensor, right: tl.tensor, length: tl.tensor, width: tl.constexpr) -> tl.tensor:
    total = tl.full([width], 0, tl.float32)
    for start in range(0, length, width):
        place = start + tl.arange(0, width)
        factor = tl.load(left + place, place < length, other=0.0).to(tl.float32)
        total += factor * tl.load(right + place, place < length, other=0.0).to(tl.float32)
    return tl.sum(total, 0)


@kernel("merge")
def _gather_deltas(
    deltas: Floats,
    nodes: Rows,
    grad_nodes: Rows,
    attention: Floats,
    grad_attention: Floats,
    has_grad_attention: Count,
    mask: Mask,
    pixels: Count,
    plan: tl.constexpr,
) -> None:
    """Σₙ attention · its whole gradient, which the two results give without a pass over the pixels."""
    line = tl.program_id(0).to(tl.int64)
    batch, word = line // mask.words, line % mask.words
    real = real_words(mask, batch, word)
    if real:
        node, grad_node = tile_of(nodes, batch, 0, word, real), tile_of(grad_nodes, batch, 0, word, real)
        width: tl.constexpr = 4 * plan.channels
        delta = _row_dot(node.starts, grad_node.starts, grad_nodes.channels, width)
        row = line * pixels
        delta += _row_dot(attention + row, grad_attention + row, has_grad_attention * pixels, width)
        tl.store(deltas + line, delta)


@kernel("gather_scan")
def _gather_backward_scan(
    grad_scores: Floats,
    buffer: AlignedFloats,
    deltas: Floats,
    grad_nodes: Rows,
    attention: Floats,
    grad_attention: Floats,
    has_grad_attention: Count,
    pixels: Rows,
    mask: Mask,
    split: Split,
    scale: Number,
    plan: tl.constexpr,
) -> None:
    """The scores' gradient, times `scale`, and this part's share of the words' gradient."""
    batch, part, word = scan_share(mask, split, plan)
    real = real_words(mask, batch, word)
    grad_node_tile = tile_of(grad_nodes, batch, 0, word, real)
    sums = sums_of(buffer, batch * split.parts + part, word, real, mask.words, pixels.channels)
    delta = tl.load(deltas + batch * mask.words + word, real, other=0.0)
    first, end = row_range(split, part)
    for start in range(first, end, split.step):
        pixel, inside = next_rows(split, start, end, plan)
        pixel_tile = tile_of(pixels, batch, 0, pixel, inside)
        table = dots(grad_node_tile, pixel_tile, plan) - delta[:, None]
        offsets = table_offsets(batch, word, mask.words, pixel, split.rows)
        live = real[:, None] & inside[None, :]
        table += tl.load(grad_attention + offsets, live & (has_grad_attention != 0), other=0.0)
        table *= tl.load(attention + offsets, live, other=0.0) * scale
        tl.store(grad_scores + offsets, table, live)
        collect(table, pixel_tile, sums, start > first, 1.0, plan)


@kernel("spread")
def _gather_backward_spread(
    grad_pixels: Rows,
    grad_scores: Floats,
    words: Rows,
    attention: Floats,
    grad_nodes: Rows,
    mask: Mask,
    pixels: Count,
    parts: Count,
    plan: tl.constexpr,
) -> None:
    """grad_scoresᵀ · words + attentionᵀ · grad_nodes, which needs no pixel."""
    batch, pixel, first = spread_share(pixels, parts, plan)
    target = tile_of(grad_pixels, batch, 0, pixel, pixel < pixels)
    as_keys = source_of(grad_scores, words, mask, batch, pixel, target.real, pixels, plan)
    as_values = source_of(attention, grad_nodes, mask, batch, pixel, target.real, pixels, plan)
    for start in range(first, target.channels, parts * plan.channels):
        store(target, start, spread(as_keys, start, plan) + spread(as_values, start, plan))


def gather(words: Tensor, pixels: Tensor, word_mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    launcher = launcher_for(pixels)
    batch, word_count, channels = words.shape
    mask = launcher.mask(word_mask, word_count)
    programs, split = launcher.split_pixels(_gather_scan, batch, word_count, pixels.shape[1])
    nodes = new_rows(words, (batch, word_count), channels)
    attention = new_floats(words, batch, word_count, split.rows)
    buffer = new_floats(words, batch, split.parts, word_count, nodes.channels)
    softmaxes = new_floats(words, batch, word_count, split.parts, 2)
    shared = (attention, buffer, softmaxes)
    launcher.run(_gather_scan, programs, *shared, read_rows(words), read_rows(pixels), mask, split, scale)
    launcher.run(_gather_finish, merge_programs(launcher, buffer), nodes, *shared, mask, split)
    return result_of(nodes, channels), attention


def gather_backward(
    grad_nodes: Tensor | None,
    grad_attention: Tensor | None,
    nodes: Tensor,
    attention: Tensor,
    words: Tensor,
    pixels: Tensor,
    word_mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    launcher = launcher_for(pixels)
    batch, word_count, channels = words.shape
    mask = launcher.mask(word_mask, word_count)
    programs, split = launcher.split_pixels(_gather_backward_scan, batch, word_count, pixels.shape[1])
    word_rows, attention = read_rows(words), attention.contiguous()
    grad_node_rows = read_gradient(grad_nodes, word_rows)
    tables = (attention, 0) if grad_attention is None else (grad_attention.contiguous(), 1)
    given = (grad_node_rows, attention, *tables)

    deltas = new_floats(words, batch, word_count)
    launcher.run(_gather_deltas, batch * word_count, deltas, read_rows(nodes), *given, mask, split.rows)
    grad_scores = new_floats(words, batch, word_count, split.rows)
    buffer = new_floats(words, batch, split.parts, word_count, word_rows.channels)
    arguments = (grad_scores, buffer, deltas, *given, read_rows(pixels), mask, split, scale)
    launcher.run(_gather_backward_scan, programs, *arguments)
    grad_words = new_rows(words, (batch, word_count), channels)
    merge(launcher, grad_words, buffer, mask)

    grad_pixels = new_rows(words, (batch, split.rows), channels)
    programs, parts = spread_programs(launcher, batch, split.rows, channels)
    sources = (grad_scores, word_rows, attention, grad_node_rows)
    launcher.run(_gather_backward_spread, programs, grad_pixels, *sources, mask, split.rows, parts)
    return result_of(grad_words, channels), result_of(grad_pixels, channels)
