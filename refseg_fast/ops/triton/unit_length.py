"""Rows of a given length: one pass each way."""

import torch
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch
from refseg_fast.ops.triton.norms import inverse_norm, radial_share
from refseg_fast.ops.triton.pointwise import columns, read, rows_from, tile_plan

_TILE = 2048


@kernel
def _unit_length(
    result: tl.tensor,
    data: tl.tensor,
    appended: tl.tensor,
    length: float,
    rows: Count,
    sample_rows: Count,
    channels: tl.constexpr,
    extra: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * plan.rows, plan)
    channel, exists = columns(0, channels, plan)
    values = read(data + row * channels + channel, (row < rows) & exists)
    values *= inverse_norm(tl.sum(values * values, 1, keep_dims=True)) * length
    starts = result + row * (channels + extra)
    tl.store(starts + channel, values, (row < rows) & exists)
    for start in tl.static_range(0, extra, 8):
        place = start + tl.arange(0, 8)[None, :]
        live = (row < rows) & (place < extra)
        tl.store(starts + channels + place, read(appended + row % sample_rows * extra + place, live), live)


@kernel
def _unit_length_backward(
    result: tl.tensor,
    grad: tl.tensor,
    data: tl.tensor,
    length: float,
    rows: Count,
    channels: tl.constexpr,
    extra: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * plan.rows, plan)
    channel, exists = columns(0, channels, plan)
    live = (row < rows) & exists
    values = read(data + row * channels + channel, live)
    gradient = read(grad + row * (channels + extra) + channel, live)
    squares = tl.sum(values * values, 1, keep_dims=True)
    gradient -= radial_share(squares, tl.sum(values * gradient, 1, keep_dims=True)) * values
    tl.store(result + row * channels + channel, gradient * (inverse_norm(squares) * length), live)


def unit_length(rows: Tensor, appended: Tensor | None, length: float) -> Tensor:
    (batch, count, channels), extra = rows.shape, 0 if appended is None else appended.shape[1]
    result, plan = rows.new_empty(batch, count, channels + extra), tile_plan(channels, _TILE)
    arguments = (result, rows, appended, length, batch * count, count, channels, extra)
    launch(_unit_length, ceil_div(batch * count, plan.rows), plan, *arguments)
    return result


def unit_length_backward(grad: Tensor, rows: Tensor, appended: Tensor | None, length: float) -> Tensor:
    batch, count, channels = rows.shape
    result, plan = torch.empty_like(rows), tile_plan(channels, _TILE)
    arguments = (result, grad, rows, length, batch * count, channels, grad.shape[2] - channels)
    launch(_unit_length_backward, ceil_div(batch * count, plan.rows), plan, *arguments)
    return result
