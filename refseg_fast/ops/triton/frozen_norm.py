"""A frozen batch norm, its shortcut and its activation, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch
from refseg_fast.ops.triton.pointwise import columns, leaky, read, rows_from, tile_plan

# The width is no constant here, so that a backbone of many widths needs few kernels.
_NARROW, _WIDE = tile_plan(32, 4096), tile_plan(128, 4096)


@triton.jit
def scale_of(
    variance: tl.tensor, weight: tl.tensor, eps: tl.tensor, channel: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    return read(weight + channel, exists) * tl.rsqrt(read(variance + channel, exists) + eps)


@triton.jit
def store_activated(
    result: tl.tensor,
    values: tl.tensor,
    shortcut: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    slope: tl.tensor,
    shortcut_last: tl.constexpr,
) -> None:
    if shortcut is None:
        values = leaky(values, slope)
    elif shortcut_last:
        values = leaky(values, slope) + read(shortcut + offsets, live)
    else:
        values = leaky(values + read(shortcut + offsets, live), slope)
    tl.store(result + offsets, values, live)


@kernel
def _frozen_norm(
    result: tl.tensor,
    data: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    eps: float,
    slope: float,
    rows: Count,
    channels: tl.tensor,
    shortcut_last: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    blocks = (channels + plan.channels - 1) // plan.channels
    row = rows_from(tl.program_id(0) // blocks * plan.rows, plan)
    channel, exists = columns(tl.program_id(0) % blocks, channels, plan)
    offsets, live = row * channels + channel, (row < rows) & exists
    centred = read(data + offsets, live) - read(mean + channel, exists)
    values = centred * scale_of(variance, weight, eps, channel, exists) + read(bias + channel, exists)
    store_activated(result, values, shortcut, offsets, live, slope, shortcut_last)


def frozen_norm(
    rows: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    eps: float,
    slope: float,
    shortcut_last: bool,
) -> Tensor:
    count, channels = rows.shape[0] * rows.shape[1], rows.shape[2]
    result, plan = torch.empty_like(rows), _NARROW if channels < _WIDE.channels else _WIDE
    programs = ceil_div(count, plan.rows) * ceil_div(channels, plan.channels)
    tensors = (result, rows, mean, variance, weight, bias, shortcut)
    launch(_frozen_norm, programs, plan, *tensors, eps, slope, count, channels, shortcut_last)
    return result
