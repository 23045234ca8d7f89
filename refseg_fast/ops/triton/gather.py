"""LSCM Eq. 1-3. Each way, a scan reads a tile of pixels for its dots, then again from L2 to collect it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import OPTIONS, Count, kernel, launch, new_floats, plans_of, scan_programs
from refseg_fast.ops.triton.merge import merge, merge_position, merge_programs, store_merged
from refseg_fast.ops.triton.spread import source_of, spread, spread_position, spread_programs
from refseg_fast.ops.triton.tiles import (
    collect,
    dots,
    load,
    next_rows,
    real_words,
    row_range,
    scan_position,
    store,
    table_offsets,
    tile_of,
)

# Finite, so that the difference of two peaks is never NaN.
_LOWEST = tl.constexpr(-3.4e38)


@kernel
def _gather_scan(
    attention: tl.tensor,
    buffer: tl.tensor,
    softmaxes: tl.tensor,
    word_rows: tl.tensor,
    pixel_rows: tl.tensor,
    mask: tl.tensor,
    scale: float,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Leaves raw scores in `attention`, and this part's peak, Σ exp(score - peak) and unnormalised nodes."""
    batch, part, word = scan_position(words, parts, plan)
    real = real_words(mask, batch, word, words)
    word_tile = tile_of(word_rows, batch, words, word, real, channels)
    sums = tile_of(buffer, batch * parts + part, words, word, real, channels)
    peak = tl.full([plan.words], _LOWEST, tl.float32)
    total = tl.full([plan.words], 0, tl.float32)
    first, end, step = row_range(pixels, parts, part, plan)
    for start in range(first, end, step):
        pixel, inside = next_rows(start, step, end, plan)
        pixel_tile = tile_of(pixel_rows, batch, pixels, pixel, inside, channels)
        scores = tl.where(inside[None, :], dots(word_tile, pixel_tile, plan) * scale, -float("inf"))
        places = attention + table_offsets(batch, word, words, pixel, pixels)
        tl.store(places, scores, real[:, None] & inside[None, :])
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        terms, shrink = tl.exp(scores - next_peak[:, None]), tl.exp(peak - next_peak)
        peak, total = next_peak, total * shrink + tl.sum(terms, 1)
        collect(terms, pixel_tile, sums, start > first, shrink[:, None], plan)
    pairs = softmaxes + ((batch * words + word) * parts + part) * 2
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


@kernel
def _gather_finish(
    nodes: tl.tensor,
    attention: tl.tensor,
    buffer: tl.tensor,
    softmaxes: tl.tensor,
    mask: tl.tensor,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Merges a word's nodes, and turns its scores into attention. Its programs share both."""
    batch, word, block, blocks = merge_position(words, channels, plan)
    real, line = real_words(mask, batch, word, words), batch * words + word
    pairs = softmaxes + line * parts * 2
    peak, total = _whole_softmax(pairs, parts, real, plan.channels)

    merged = tl.full([plan.rows, plan.channels], 0, tl.float32)
    for first in range(0, parts, plan.rows):
        part = first + tl.arange(0, plan.rows)
        present = real & (part < parts)
        share = tl.exp(tl.load(pairs + 2 * part, present, other=_LOWEST) - peak) / total
        sums = tile_of(buffer, batch * parts + part, words, word, present, channels)
        merged += load(sums, block * plan.channels, plan) * share[:, None]
    store_merged(nodes, line, block * plan.channels, merged, channels)

    for start in range(block * plan.channels, pixels, blocks * plan.channels):
        pixel = start + tl.arange(0, plan.channels)
        places = attention + line * pixels + pixel
        scores = tl.load(places, real & (pixel < pixels), other=-float("inf"))
        tl.store(places, tl.exp(scores - peak) / total, pixel < pixels)


@triton.jit
def _row_dot(left: tl.tensor, right: tl.tensor, line: tl.tensor, length: tl.tensor) -> tl.tensor:
    total = tl.full([1024], 0, tl.float32)
    for start in range(0, length, 1024):
        place = start + tl.arange(0, 1024)
        values = tl.load(left + line * length + place, place < length, other=0.0).to(tl.float32)
        total += values * tl.load(right + line * length + place, place < length, other=0.0).to(tl.float32)
    return tl.sum(total, 0)


@kernel
def _gather_deltas(
    deltas: tl.tensor,
    nodes: tl.tensor,
    grad_nodes: tl.tensor,
    attention: tl.tensor,
    grad_attention: tl.tensor,
    pixels: Count,
    channels: tl.constexpr,
) -> None:
    """Σₙ attention · its whole gradient, which the two results give without a pass over the pixels.

    A padded word's is never read.
    """
    line = tl.program_id(0).to(tl.int64)
    delta = _row_dot(nodes, grad_nodes, line, channels)
    if grad_attention is not None:
        delta += _row_dot(attention, grad_attention, line, pixels)
    tl.store(deltas + line, delta)


@kernel
def _gather_backward_scan(
    grad_scores: tl.tensor,
    buffer: tl.tensor,
    deltas: tl.tensor,
    grad_nodes: tl.tensor,
    attention: tl.tensor,
    grad_attention: tl.tensor,
    pixel_rows: tl.tensor,
    mask: tl.tensor,
    scale: float,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The scores' gradient, times `scale`, and this part's share of the words' gradient."""
    batch, part, word = scan_position(words, parts, plan)
    real = real_words(mask, batch, word, words)
    grad_node_tile = tile_of(grad_nodes, batch, words, word, real, channels)
    sums = tile_of(buffer, batch * parts + part, words, word, real, channels)
    delta = tl.load(deltas + batch * words + word, real, other=0.0)
    first, end, step = row_range(pixels, parts, part, plan)
    for start in range(first, end, step):
        pixel, inside = next_rows(start, step, end, plan)
        pixel_tile = tile_of(pixel_rows, batch, pixels, pixel, inside, channels)
        table = dots(grad_node_tile, pixel_tile, plan) - delta[:, None]
        offsets = table_offsets(batch, word, words, pixel, pixels)
        live = real[:, None] & inside[None, :]
        if grad_attention is not None:
            table += tl.load(grad_attention + offsets, live, other=0.0)
        table *= tl.load(attention + offsets, live, other=0.0) * scale
        tl.store(grad_scores + offsets, table, live)
        collect(table, pixel_tile, sums, start > first, 1.0, plan)


@kernel
def _gather_backward_spread(
    grad_pixels: tl.tensor,
    grad_scores: tl.tensor,
    word_rows: tl.tensor,
    attention: tl.tensor,
    grad_nodes: tl.tensor,
    mask: tl.tensor,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """grad_scoresᵀ · words + attentionᵀ · grad_nodes, which needs no pixel."""
    batch, pixel, first = spread_position(pixels, parts, plan)
    target = tile_of(grad_pixels, batch, pixels, pixel, pixel < pixels, channels)
    as_keys = source_of(grad_scores, word_rows, mask, batch, words, pixel, pixels, target, plan)
    as_values = source_of(attention, grad_nodes, mask, batch, words, pixel, pixels, target, plan)
    for start in range(first, channels, parts * plan.channels):
        store(target, start, spread(as_keys, start, plan) + spread(as_values, start, plan))


def gather(words: Tensor, pixels: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    (batch, word_count, channels), pixel_count, plans = words.shape, pixels.shape[1], plans_of(words)
    programs, parts = scan_programs(words, pixel_count, plans.gather_scan)
    nodes, attention = torch.empty_like(words), new_floats(words, batch, word_count, pixel_count)
    buffer = new_floats(words, batch, parts, word_count, channels)
    shared = (attention, buffer, new_floats(words, batch, word_count, parts, 2))
    sizes = (word_count, pixel_count, parts, channels)
    launch(_gather_scan, programs, plans.gather_scan, *shared, words, pixels, mask, scale, *sizes)
    launch(_gather_finish, merge_programs(nodes), plans.merge, nodes, *shared, mask, *sizes)
    return nodes, attention


def gather_backward(
    grad_nodes: Tensor | None,
    grad_attention: Tensor | None,
    nodes: Tensor,
    attention: Tensor,
    words: Tensor,
    pixels: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    (batch, word_count, channels), pixel_count, plans = words.shape, pixels.shape[1], plans_of(words)
    grad_nodes = torch.zeros_like(nodes) if grad_nodes is None else grad_nodes
    given = (grad_nodes, attention, grad_attention)
    deltas = new_floats(words, batch, word_count)
    _gather_deltas[(batch * word_count,)](deltas, nodes, *given, pixel_count, channels, **OPTIONS)

    programs, parts = scan_programs(words, pixel_count, plans.gather_scan)
    grad_words, grad_scores = torch.empty_like(words), torch.empty_like(attention)
    buffer = new_floats(words, batch, parts, word_count, channels)
    arguments = (grad_scores, buffer, deltas, *given, pixels, mask, scale, word_count, pixel_count, parts)
    launch(_gather_backward_scan, programs, plans.gather_scan, *arguments, channels)
    merge(grad_words, buffer, mask)

    grad_pixels = torch.empty_like(pixels)
    programs, parts = spread_programs(words, pixel_count, plans.spread)
    sources = (grad_scores, words, attention, grad_nodes, mask, word_count, pixel_count, parts)
    launch(_gather_backward_spread, programs, plans.spread, grad_pixels, *sources, channels)
    return grad_words, grad_pixels
