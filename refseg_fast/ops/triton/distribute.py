"""LSCM Eq. 9: one write of the pixels forward, one read of their gradient backward."""

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops import formulas
from refseg_fast.ops.triton.arguments import (
    AlignedFloats,
    Count,
    Floats,
    Mask,
    Rows,
    Split,
    new_floats,
    new_rows,
    read_rows,
    result_of,
)
from refseg_fast.ops.triton.launch import kernel, launcher_for
from refseg_fast.ops.triton.merge import merge, sums_of
from refseg_fast.ops.triton.spread import Source, source_of, spread, spread_programs, spread_share
from refseg_fast.ops.triton.tiles import (
    Tile,
    earlier_sums,
    factor_of,
    load,
    load_transposed,
    next_rows,
    product,
    real_words,
    row_range,
    scan_share,
    store,
    table_offsets,
    tile_of,
)

_SMALLEST_NORM = tl.constexpr(formulas.SMALLEST_NORM)


@triton.jit
def _inverse_norm(squares: tl.tensor) -> tl.tensor:
    return 1 / tl.maximum(tl.sqrt_rn(squares), _SMALLEST_NORM, propagate_nan=tl.PropagateNan.ALL)


@kernel("spread")
def _distribute(
    result: Rows,
    attention: Floats,
    nodes: Rows,
    mask: Mask,
    pixels: Count,
    parts: Count,
    normalize: Count,
    plan: tl.constexpr,
) -> None:
    batch, pixel, first = spread_share(pixels, parts, plan)
    target = tile_of(result, batch, 0, pixel, pixel < pixels)
    source = source_of(attention, nodes, mask, batch, pixel, target.real, pixels, plan)
    inverse = tl.full([plan.rows], 1, tl.float32)
    if normalize != 0:
        # The pixels are formed twice, first only to be measured. That reads no more than the nodes.
        squares = tl.full([plan.rows], 0, tl.float32)
        for start in range(0, nodes.channels, plan.channels):
            raw = spread(source, start, plan)
            squares += tl.sum(raw * raw, 1)
        inverse = _inverse_norm(squares)
    for start in range(first, nodes.channels, parts * plan.channels):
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
    inverse = _inverse_norm(squares)
    # Below the smallest norm, the divisor is a constant.
    return inverse, tl.where(tl.sqrt_rn(squares) >= _SMALLEST_NORM, along * inverse * inverse, 0.0)


@triton.jit
def _backward_scan(
    grad_attention: Floats,
    buffer: AlignedFloats,
    grad_pixels: Rows,
    attention: Floats,
    nodes: Rows,
    mask: Mask,
    split: Split,
    normalize: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The attention's gradient, and this part's share of the nodes'.

    For raw pixels x with gradient g after normalisation, x's gradient is (g - along · x) / ‖x‖, where
    along = x·g / ‖x‖². The division is done on the tables, as it could overflow float16.
    """
    batch, part, word = scan_share(mask, split, plan)
    real = real_words(mask, batch, word)
    node_tile = tile_of(nodes, batch, 0, word, real)
    sums = sums_of(buffer, batch * split.parts + part, word, real, mask.words, nodes.channels)
    first, end = row_range(split, part)
    for start in range(first, end, split.step):
        pixel, inside = next_rows(split, start, end, plan)
        gradient_tile = tile_of(grad_pixels, batch, 0, pixel, inside)
        offsets = table_offsets(batch, word, mask.words, pixel, split.rows)
        table = tl.load(attention + offsets, real[:, None] & inside[None, :], other=0.0)
        if normalize:
            source = source_of(attention, nodes, mask, batch, pixel, inside, split.rows, plan)
            inverse, along = _measure(source, gradient_tile, plan)
            table *= inverse[None, :]

        factor, earlier = factor_of(table, node_tile), earlier_sums(sums, start > first)
        result = tl.full([plan.rows, plan.words], 0, tl.float32)
        for at in tl.range(0, nodes.channels, plan.channels, num_stages=plan.stages):
            gradient = load(gradient_tile, at, plan)
            if normalize:
                radial = along[:, None] * spread(source, at, plan)
                gradient = (gradient.to(tl.float32) - radial).to(gradient.dtype)
                again = gradient
            else:
                again = tl.trans(load_transposed(gradient_tile, at, plan))
            result = tl.dot(
                again, load_transposed(node_tile, at, plan), result, input_precision=plan.precision
            )
            store(sums, at, product(factor, gradient, plan) + load(earlier, at, plan))
        if normalize:
            result *= inverse[:, None]
        present = (word < mask.words)[:, None] & inside[None, :]
        tl.store(grad_attention + offsets, tl.where(real[:, None], tl.trans(result), 0.0), present)


@kernel("distribute_scan")
def _distribute_backward(
    grad_attention: Floats,
    buffer: AlignedFloats,
    grad_pixels: Rows,
    attention: Floats,
    nodes: Rows,
    mask: Mask,
    split: Split,
    plan: tl.constexpr,
) -> None:
    _backward_scan(grad_attention, buffer, grad_pixels, attention, nodes, mask, split, False, plan)


@kernel("normalized_scan")
def _distribute_normalized_backward(
    grad_attention: Floats,
    buffer: AlignedFloats,
    grad_pixels: Rows,
    attention: Floats,
    nodes: Rows,
    mask: Mask,
    split: Split,
    plan: tl.constexpr,
) -> None:
    _backward_scan(grad_attention, buffer, grad_pixels, attention, nodes, mask, split, True, plan)


def distribute(attention: Tensor, nodes: Tensor, word_mask: Tensor | None, normalize: bool) -> Tensor:
    launcher = launcher_for(nodes)
    (batch, words, channels), pixels = nodes.shape, attention.shape[2]
    result = new_rows(nodes, (batch, pixels), channels)
    programs, parts = spread_programs(launcher, batch, pixels, channels)
    inputs = (attention.contiguous(), read_rows(nodes), launcher.mask(word_mask, words))
    launcher.run(_distribute, programs, result, *inputs, pixels, parts, int(normalize))
    return result_of(result, channels)


def distribute_backward(
    grad_pixels: Tensor, attention: Tensor, nodes: Tensor, word_mask: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    launcher = launcher_for(nodes)
    batch, words, channels = nodes.shape
    mask = launcher.mask(word_mask, words)
    scan = _distribute_normalized_backward if normalize else _distribute_backward
    programs, split = launcher.split_pixels(scan, batch, words, attention.shape[2])
    grad_attention = new_floats(nodes, batch, words, split.rows)
    grad_nodes = new_rows(nodes, (batch, words), channels)
    buffer = new_floats(nodes, batch, split.parts, words, grad_nodes.channels)
    inputs = (read_rows(grad_pixels), attention.contiguous(), read_rows(nodes))
    launcher.run(scan, programs, grad_attention, buffer, *inputs, mask, split)
    merge(launcher, grad_nodes, buffer, mask)
    return grad_attention, result_of(grad_nodes, channels)
