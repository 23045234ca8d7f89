"""A frozen network's convolution as a matrix product over its taps, normed before it is stored."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton import cards
from refseg_fast.ops.triton.frozen_norm import scale_of, store_activated
from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch
from refseg_fast.ops.triton.plans import Plan
from refseg_fast.ops.triton.pointwise import read

# With fewer channels, as in a photo, a step of the product takes several taps.
_FEW_CHANNELS = 16


class Windows(NamedTuple):
    """For each pixel of a tile, the top left corner of what its filter covers."""

    corners: tl.tensor
    top: tl.tensor
    left: tl.tensor
    height: tl.tensor
    width: tl.tensor
    channels: tl.tensor
    dilation: tl.tensor


@triton.jit
def _under_tap(
    windows: Windows, tap: tl.tensor, channel: tl.tensor, exists: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    if size == 1:
        values = tl.load(windows.corners + channel, exists, other=0.0)
    else:
        down, right = tap // size * windows.dilation, tap % size * windows.dilation
        # Without a sign, what lies before the image is past its end.
        inside = (windows.top + down).to(tl.uint32) < windows.height
        inside &= (windows.left + right).to(tl.uint32) < windows.width
        offsets = (down * windows.width + right).to(tl.int64) * windows.channels + channel
        values = tl.load(windows.corners + offsets, inside & exists, other=0.0)
    return values


@triton.jit
def _scale_and_shift(norm: tl.tuple, eps: tl.tensor, output: tl.tensor, outputs: tl.tensor) -> tl.tuple:
    """From the norm's mean, variance, gain and bias. Each is the first of four rows, above zeros."""
    # Triton would repeat a smaller load in every thread that needs its values, and run out of registers.
    channel = tl.broadcast_to(output[None, :], [4, output.shape[0]])
    live = (channel < outputs) & (tl.arange(0, 4)[:, None] == 0)
    scale = tl.where(live, scale_of(norm[1], norm[2], eps, channel, live), 0.0)
    return scale, read(norm[3] + channel, live) - read(norm[0] + channel, live) * scale


@kernel
def _frozen_convolve(
    result: tl.tensor,
    pixels: tl.tensor,
    weight: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    eps: float,
    slope: float,
    rows: Count,
    height: Count,
    width: Count,
    stride: Count,
    dilation: Count,
    channels: tl.tensor,
    outputs: tl.tensor,
    size: tl.constexpr,
    few_channels: tl.constexpr,
    shortcut_last: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """A tile has `plan.rows` of the result's pixels and `plan.words` of its channels."""
    # Programs that read the same pixels are neighbours, and so share them in L2.
    blocks = (outputs + plan.words - 1) // plan.words
    row = tl.program_id(0) // blocks * plan.rows + tl.arange(0, plan.rows)
    output = tl.program_id(0) % blocks * plan.words + tl.arange(0, plan.words)
    scale, shift = _scale_and_shift((mean, variance, gain, bias), eps, output, outputs)

    # Past the last row or filter, the loads repeat an earlier one, which spares them a mask.
    pixel = tl.expand_dims(tl.where(row < rows, row, 0), 0 if few_channels else 1)
    filters = weight + tl.where(output < outputs, output, 0).to(tl.int64)[:, None] * (size * size) * channels
    result_height, result_width = (height - 1) // stride + 1, (width - 1) // stride + 1
    line, margin = pixel // result_width, size // 2 * dilation
    top, left = line % result_height * stride - margin, pixel % result_width * stride - margin
    corners = pixels + (((line // result_height).to(tl.int64) * height + top) * width + left) * channels
    windows = Windows(corners, top, left, height, width, channels, dilation)

    total, step = tl.full([plan.rows, plan.words], 0, tl.float32), tl.arange(0, plan.channels)
    if few_channels:
        for start in range(0, size * size * few_channels, plan.channels):
            place = start + step
            exists = place < size * size * few_channels
            # Transposed, so that a thread follows one pixel.
            tap, channel = place[:, None] // few_channels, place[:, None] % few_channels
            values = tl.trans(_under_tap(windows, tap, channel, exists[:, None], size))
            taps = tl.load(filters + place[None, :], exists[None, :], other=0.0)
            total = tl.dot(values, tl.trans(taps), total, input_precision=plan.precision)
    else:
        steps = (channels + plan.channels - 1) // plan.channels
        for number in range(size * size * steps):
            tap, channel = number // steps, number % steps * plan.channels + step[None, :]
            values = _under_tap(windows, tap, channel, channel < channels, size)
            taps = tl.load(filters + tap * channels + channel, channel < channels, other=0.0)
            total = tl.dot(values, tl.trans(taps), total, input_precision=plan.precision)

    normed = total * tl.sum(scale, 0)[None, :] + tl.sum(shift, 0)[None, :]
    offsets = row[:, None].to(tl.int64) * outputs + output[None, :]
    live = (row < rows)[:, None] & (output < outputs)[None, :]
    store_activated(result, normed, shortcut, offsets, live, slope, shortcut_last)


def _plan(pixels: Tensor, rows: int, outputs: int, size: int) -> Plan:
    if pixels.dtype == torch.float32 or not cards.card_of(pixels.device.index).has_tensor_cores:
        return Plan(words=64, rows=64, channels=16, warps=8, stages=2)
    if pixels.shape[3] < 64:
        return Plan(words=32 if outputs <= 32 else 64, rows=128, channels=32, warps=4, stages=2)
    if outputs < 128 or rows * outputs < 128 * 128 * 132:
        return Plan(words=64, rows=64, channels=64, warps=4, stages=4)
    return Plan(words=128, rows=128, channels=64, warps=8, stages=3, registers=128)


def frozen_convolve(
    pixels: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    stride: int,
    dilation: int,
    eps: float,
    slope: float,
    shortcut_last: bool,
) -> Tensor:
    (batch, height, width, channels), (outputs, size) = pixels.shape, weight.shape[:2]
    result = pixels.new_empty(batch, ceil_div(height, stride), ceil_div(width, stride), outputs)
    rows, few_channels = result.shape[:3].numel(), channels if channels < _FEW_CHANNELS else 0
    plan = _plan(pixels, rows, outputs, size)
    tensors = (result, pixels, weight.to(pixels.dtype), mean, variance, gain, bias, shortcut)
    sizes = (rows, height, width, stride, dilation, channels, outputs, size, few_channels)
    programs = ceil_div(rows, plan.rows) * ceil_div(outputs, plan.words)
    is_last = shortcut_last and shortcut is not None
    launch(_frozen_convolve, programs, plan, *tensors, eps, slope, *sizes, is_last)
    return result
