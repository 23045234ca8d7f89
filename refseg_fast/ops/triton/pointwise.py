"""What the kernels without a matrix product share: their tiles, and their activations."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.cards import INTERPRETED
from refseg_fast.ops.triton.plans import Plan


@functools.cache
def tile_plan(
    channels: int, elements: int, *, widest: int | None = None, warps: int = 4, stages: int = 1
) -> Plan:
    """Tiles of about `elements` values, which hold whole rows unless those are past the `widest`."""
    width = 1 << (min(channels, widest or channels) - 1).bit_length()
    # Past 16 values of a row for each thread, registers would spill.
    return Plan(1, max(elements // width, 1), width, max(warps, width // 512), stages)


def approximates(tensor: Tensor) -> bool:
    """The hardware's tanh is a tenth of the work, and good to 11 bits: three more than bfloat16 keeps."""
    return tensor.dtype == torch.bfloat16 and not INTERPRETED


@triton.jit
def tanh(x: tl.tensor, approximate: tl.constexpr) -> tl.tensor:
    if approximate:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # Near zero the exponential's form cancels, so a series takes over.
        near, falling = tl.where(tl.abs(x) < 0.3, x, 0.0), tl.exp(-2 * tl.abs(x))
        square = near * near
        series = near + near * square * (
            -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        )
        size = (1 - falling) / (1 + falling)
        result = tl.where(tl.abs(x) < 0.3, series, tl.where(x < 0, -size, size))
    return result


@triton.jit
def sigmoid(x: tl.tensor, approximate: tl.constexpr) -> tl.tensor:
    return 0.5 + 0.5 * tanh(0.5 * x, True) if approximate else 1 / (1 + tl.exp(-x))


@triton.jit
def leaky(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@triton.jit
def read(places: tl.tensor, live: tl.tensor) -> tl.tensor:
    """In float32, with zeros where it is not `live`."""
    return tl.load(places, live, other=0.0).to(tl.float32)


@triton.jit
def zeros(plan: tl.constexpr) -> tl.tensor:
    return tl.full([plan.rows, plan.channels], 0, tl.float32)


@triton.jit
def columns(block: tl.tensor, channels: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    """A block's channels as `[1, width]`, and which of them exist."""
    channel = block * plan.channels + tl.arange(0, plan.channels)[None, :]
    return channel, channel < channels


@triton.jit
def rows_from(start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """A tile's rows as `[height, 1]`, wide enough for any offset."""
    return (start + tl.arange(0, plan.rows)[:, None]).to(tl.int64)


@triton.jit
def store_column_sums(places: tl.tensor, values: tl.tensor, exists: tl.tensor) -> None:
    tl.store(places, tl.sum(values, 0, keep_dims=True), exists)
