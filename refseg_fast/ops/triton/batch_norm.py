"""Batch norm and its activation. Each way: partial sums over the rows, their merging, and one more pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch, new_floats, processors
from refseg_fast.ops.triton.plans import Plan
from refseg_fast.ops.triton.pointwise import (
    columns,
    leaky,
    read,
    rows_from,
    store_column_sums,
    tile_plan,
    zeros,
)

_TILE = 4096
_PROGRAMS_PER_PROCESSOR = 2
_MERGE = Plan(words=1, rows=128, channels=8, warps=4)


@kernel
def _moments(
    partials: tl.tensor, data: tl.tensor, rows: Count, channels: tl.constexpr, plan: tl.constexpr
) -> None:
    """Σx and Σx² of this program's tiles, counted from the first row so that a large mean does not cancel."""
    channel, exists = columns(0, channels, plan)
    origin, sums, squares = read(data + channel, exists), zeros(plan), zeros(plan)
    for start in tl.range(tl.program_id(0) * plan.rows, rows, tl.num_programs(0) * plan.rows, num_stages=3):
        row = rows_from(start, plan)
        values = tl.where(
            row < rows, read(data + row * channels + channel, (row < rows) & exists) - origin, 0.0
        )
        sums += values
        squares += values * values
    places = partials + tl.program_id(0) * 2 * channels + channel
    store_column_sums(places, sums, exists)
    store_column_sums(places + channels, squares, exists)


@kernel
def _merge_moments(
    statistics: tl.tensor,
    partials: tl.tensor,
    data: tl.tensor,
    rows: Count,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    channel, exists = columns(tl.program_id(0), channels, plan)
    sums, squares = zeros(plan).to(tl.float64), zeros(plan).to(tl.float64)
    for start in range(0, parts, plan.rows):
        part = rows_from(start, plan)
        places = partials + part * 2 * channels + channel
        sums += read(places, (part < parts) & exists)
        squares += read(places + channels, (part < parts) & exists)
    mean = tl.sum(sums, 0, keep_dims=True) / rows
    variance = (tl.sum(squares, 0, keep_dims=True) / rows - mean * mean).to(tl.float32)
    tl.store(statistics + channel, (mean + read(data + channel, exists)).to(tl.float32), exists)
    tl.store(statistics + channels + channel, tl.where(variance < 0, 0.0, variance), exists)


@triton.jit
def _norm_of(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:
    """Each channel's mean, inverse deviation, weight and bias."""
    channel, exists = columns(0, channels, plan)
    inverse = tl.where(exists, tl.rsqrt(read(statistics + channels + channel, exists) + eps), 0.0)
    return (
        read(statistics + channel, exists),
        inverse,
        read(weight + channel, exists),
        read(bias + channel, exists),
    )


@kernel
def _normalize(
    result: tl.tensor,
    statistics: tl.tensor,
    data: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    readout: tl.tensor,
    eps: float,
    slope: float,
    rows: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    # From the last rows to the first, to begin with what the pass before has left in L2.
    row = rows_from((tl.num_programs(0) - 1 - tl.program_id(0)) * plan.rows, plan)
    channel, exists = columns(0, channels, plan)
    offsets, live = row * channels + channel, (row < rows) & exists
    mean, inverse, gain, shift = _norm_of(statistics, weight, bias, eps, channels, plan)
    activated = leaky((read(data + offsets, live) - mean) * inverse * gain + shift, slope)
    if readout is None:
        tl.store(result + offsets, activated, live)
    else:
        tl.store(
            result + row, tl.sum(activated * read(readout + channel, exists), 1, keep_dims=True), row < rows
        )


@kernel
def _backward_pass(
    result: tl.tensor,
    totals: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    data: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    readout: tl.tensor,
    eps: float,
    slope: float,
    rows: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Partial sums of the bias's, weight's and readout's gradients; or given their `totals`, the rows'."""
    channel, exists = columns(0, channels, plan)
    mean, inverse, gain, shift = _norm_of(statistics, weight, bias, eps, channels, plan)
    if readout is not None:
        readout_weights = read(readout + channel, exists)
    if totals is not None:
        mean_gradient = read(totals + channel, exists) / rows
        mean_projection = read(totals + channels + channel, exists) / rows
    grad_bias, grad_weight, grad_readout = zeros(plan), zeros(plan), zeros(plan)
    for start in tl.range(tl.program_id(0) * plan.rows, rows, tl.num_programs(0) * plan.rows, num_stages=3):
        row = rows_from(start, plan)
        offsets, live = row * channels + channel, (row < rows) & exists
        standard = (read(data + offsets, live) - mean) * inverse
        normed = standard * gain + shift
        if readout is None:
            gradient = read(grad + offsets, live)
        else:
            given = read(grad + row, row < rows)
            gradient = given * readout_weights
            grad_readout += given * leaky(normed, slope)
        gradient = tl.where(normed > 0, gradient, gradient * slope)
        if totals is None:
            grad_bias += gradient
            grad_weight += gradient * standard
        else:
            centred = gradient - mean_gradient - standard * mean_projection
            tl.store(result + offsets, centred * (inverse * gain), live)
    if totals is None:
        places = result + tl.program_id(0) * 3 * channels + channel
        store_column_sums(places, grad_bias, exists)
        store_column_sums(places + channels, grad_weight, exists)
        store_column_sums(places + 2 * channels, grad_readout, exists)


@kernel
def _merge_gradients(
    totals: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_readout: tl.tensor,
    partials: tl.tensor,
    parts: Count,
    channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """An operator's results may not share memory, so each total also goes to a tensor of its own."""
    place, exists = columns(tl.program_id(0), 3 * channels, plan)
    sums = zeros(plan)
    for start in range(0, parts, plan.rows):
        part = rows_from(start, plan)
        sums += read(partials + part * 3 * channels + place, (part < parts) & exists)
    total, channel = tl.sum(sums, 0, keep_dims=True), place % channels
    tl.store(totals + place, total, exists)
    tl.store(grad_bias + channel, total, place // channels == 0)
    tl.store(grad_weight + channel, total, place // channels == 1)
    if grad_readout is not None:
        tl.store(grad_readout + channel, total, place // channels == 2)


def _shares(rows: Tensor, elements: int) -> tuple[int, int, Plan]:
    """How many rows there are, how many programs stride over them, and in what tiles."""
    count, plan = rows.shape[0] * rows.shape[1], tile_plan(rows.shape[2], elements, warps=8)
    return count, min(ceil_div(count, plan.rows), _PROGRAMS_PER_PROCESSOR * processors(rows)), plan


def batch_norm(
    rows: Tensor, weight: Tensor, bias: Tensor, readout: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    (count, parts, plan), channels = _shares(rows, _TILE), rows.shape[2]
    partials, statistics = new_floats(rows, parts, 2, channels), new_floats(rows, 2, channels)
    launch(_moments, parts, plan, partials, rows, count, channels)
    blocks = ceil_div(channels, _MERGE.channels)
    launch(_merge_moments, blocks, _MERGE, statistics, partials, rows, count, parts, channels)
    result = rows.new_empty(*rows.shape[:2], 1 if readout.numel() else channels)
    inputs = (
        statistics,
        rows,
        weight,
        bias,
        readout if readout.numel() else None,
        eps,
        slope,
        count,
        channels,
    )
    plan = tile_plan(channels, _TILE)
    launch(_normalize, ceil_div(count, plan.rows), plan, result, *inputs)
    return result, statistics


def batch_norm_backward(
    grad: Tensor,
    grad_statistics: Tensor | None,
    statistics: Tensor,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor,
    readout: Tensor,
    eps: float,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (count, parts, plan), channels = _shares(rows, _TILE // 2), rows.shape[2]
    inputs = (
        statistics,
        rows,
        weight,
        bias,
        readout if readout.numel() else None,
        eps,
        slope,
        count,
        channels,
    )
    grad_rows, grad_weight, grad_bias, grad_readout = map(torch.empty_like, (rows, weight, bias, readout))
    partials, totals = new_floats(rows, parts, 3, channels), new_floats(rows, 3, channels)
    launch(_backward_pass, parts, plan, partials, None, grad, *inputs)
    results = (totals, grad_weight, grad_bias, grad_readout if readout.numel() else None)
    blocks = ceil_div(3 * channels, _MERGE.channels)
    launch(_merge_gradients, blocks, _MERGE, *results, partials, parts, channels)
    launch(_backward_pass, min(2 * parts, ceil_div(count, plan.rows)), plan, grad_rows, totals, grad, *inputs)
    return grad_rows, grad_weight, grad_bias, grad_readout
