"""LSCM Eq. 9: one write of the pixels forward, one read of their gradient backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, kernel, launch, new_floats, plans_of, scan_programs
from refseg_fast.ops.triton.merge import merge
from refseg_fast.ops.triton.norms import inverse_norm, radial_share
from refseg_fast.ops.triton.spread import Source, source_of, spread, spread_position, spread_programs
from refseg_fast.ops.triton.tiles import (
    Tile,
    earlier_sums,
    load,
    load_transposed,
    multiplier_of,
    next_rows,
    product,
    real_words,
    row_range,
    scan_position,
    store,
    table_offsets,
    tile_of,
)


@kernel
def _distribute(
    result: tl.tensor,
    attention: tl.tensor,
    nodes: tl.tensor,
    mask: tl.tensor,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    normalize: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    batch, pixel, first = spread_position(pixels, parts, plan)
    target = tile_of(result, batch, pixels, pixel, pixel < pixels, channels)
    source = source_of(attention, nodes, mask, batch, words, pixel, pixels, target, plan)
    inverse = tl.full([plan.rows], 1, tl.float32)
    if normalize:
        # The pixels are formed twice, first only to be measured. That reads no more than the nodes.
        squares = tl.full([plan.rows], 0, tl.float32)
        for start in range(0, channels, plan.channels):
            raw = spread(source, start, plan)
            squares += tl.sum(raw * raw, 1)
        inverse = inverse_norm(squares)
    for start in range(first, channels, parts * plan.channels):
        store(target, start, spread(source, start, plan) * inverse[:, None])


@triton.jit
def _measure(source: Source, gradient: Tile, plan: tl.constexpr) -> tl.tuple:
    """1 / ‖x‖ and x·g / ‖x‖², for raw pixels x, which are cheaper to form again than to read back."""
    squares = tl.full([plan.rows], 0, tl.float32)
    along = tl.full([plan.rows], 0, tl.float32)
    steps = (gradient.channels + plan.channels - 1) // plan.channels
    # Backwards, so that the second reading begins with what is freshest in L2.
    for step in tl.range(steps, num_stages=plan.stages):
        start = (steps - 1 - step) * plan.channels
        raw = spread(source, start, plan)
        squares += tl.sum(raw * raw, 1)
        along += tl.sum(raw * load(gradient, start, plan).to(tl.float32), 1)
    return inverse_norm(squares), radial_share(squares, along)


@kernel
def _distribute_backward(
    grad_attention: tl.tensor,
    buffer: tl.tensor,
    grad_pixels: tl.tensor,
    attention: tl.tensor,
    nodes: tl.tensor,
    mask: tl.tensor,
    words: Count,
    pixels: Count,
    parts: Count,
    channels: tl.constexpr,
    normalize: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The attention's gradient, and this part's share of the nodes'.

    For raw pixels x with gradient g after normalisation, x's gradient is (g - along · x) / ‖x‖, where
    along = x·g / ‖x‖². The division is done on the tables, as it could overflow float16.
    """
    batch, part, word = scan_position(words, parts, plan)
    real = real_words(mask, batch, word, words)
    node_tile = tile_of(nodes, batch, words, word, real, channels)
    sums = tile_of(buffer, batch * parts + part, words, word, real, channels)
    first, end, step = row_range(pixels, parts, part, plan)
    for start in range(first, end, step):
        pixel, inside = next_rows(start, step, end, plan)
        gradient_tile = tile_of(grad_pixels, batch, pixels, pixel, inside, channels)
        offsets = table_offsets(batch, word, words, pixel, pixels)
        table = tl.load(attention + offsets, real[:, None] & inside[None, :], other=0.0)
        if normalize:
            source = source_of(attention, nodes, mask, batch, words, pixel, pixels, gradient_tile, plan)
            inverse, along = _measure(source, gradient_tile, plan)
            table *= inverse[None, :]

        multiplier, earlier = multiplier_of(table, node_tile), earlier_sums(sums, start > first)
        result = tl.full([plan.rows, plan.words], 0, tl.float32)
        for at in tl.range(0, channels, plan.channels, num_stages=plan.stages):
            gradient, node_columns = load(gradient_tile, at, plan), load_transposed(node_tile, at, plan)
            if normalize:
                tangent = gradient.to(tl.float32) - along[:, None] * spread(source, at, plan)
                gradient = tangent.to(gradient.dtype)
                result = tl.dot(gradient, node_columns, result, input_precision=plan.precision)
                if gradient.dtype != tl.float32:
                    # What rounding lost lies partly along the pixel, and a small norm would magnify it.
                    result = tl.dot(
                        (tangent - gradient.to(tl.float32)).to(gradient.dtype), node_columns, result
                    )
            else:
                again = tl.trans(load_transposed(gradient_tile, at, plan))
                result = tl.dot(again, node_columns, result, input_precision=plan.precision)
            store(sums, at, product(multiplier, gradient, plan) + load(earlier, at, plan))
        if normalize:
            result *= inverse[:, None]
        present = (word < words)[:, None] & inside[None, :]
        tl.store(grad_attention + offsets, tl.where(real[:, None], tl.trans(result), 0.0), present)


def distribute(attention: Tensor, nodes: Tensor, mask: Tensor | None, normalize: bool) -> Tensor:
    (batch, words, channels), pixels, plan = nodes.shape, attention.shape[2], plans_of(nodes).spread
    result = nodes.new_empty(batch, pixels, channels)
    programs, parts = spread_programs(nodes, pixels, plan)
    sizes = (words, pixels, parts, channels)
    launch(_distribute, programs, plan, result, attention, nodes, mask, *sizes, normalize)
    return result


def distribute_backward(
    grad_pixels: Tensor, attention: Tensor, nodes: Tensor, mask: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    (batch, words, channels), pixels, plans = nodes.shape, attention.shape[2], plans_of(nodes)
    plan = plans.normalized_scan if normalize else plans.distribute_scan
    programs, parts = scan_programs(nodes, pixels, plan)
    grad_attention, grad_nodes = torch.empty_like(attention), torch.empty_like(nodes)
    buffer = new_floats(nodes, batch, parts, words, channels)
    tensors = (grad_attention, buffer, grad_pixels, attention, nodes, mask)
    launch(_distribute_backward, programs, plan, *tensors, words, pixels, parts, channels, normalize)
    merge(grad_nodes, buffer, mask)
    return grad_attention, grad_nodes
