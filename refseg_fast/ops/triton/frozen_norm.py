"""A frozen batch norm, its shortcut and its activation, in one pass."""

import torch
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch
from refseg_fast.ops.triton.pointwise import columns, leaky, read, rows_from, tile_plan

# The width is no constant here, so that a backbone of many widths needs few kernels.
_NARROW, _WIDE = tile_plan(32, 4096), tile_plan(128, 4096)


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
    values = read(data + offsets, live)
    if shortcut is not None:
        added = read(shortcut + offsets, live)
    scale = read(weight + channel, exists) * tl.rsqrt(read(variance + channel, exists) + eps)
    values = (values - read(mean + channel, exists)) * scale + read(bias + channel, exists)
    if shortcut is None:
        values = leaky(values, slope)
    elif shortcut_last:
        values = leaky(values, slope) + added
    else:
        values = leaky(values + added, slope)
    tl.store(result + offsets, values, live)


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
