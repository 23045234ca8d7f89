"""LSCM's Mutan product. The backward first measures each pixel, and then sums over an image's expressions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch, new_floats
from refseg_fast.ops.triton.norms import inverse_norm, radial_share
from refseg_fast.ops.triton.pointwise import (
    approximates,
    columns,
    read,
    rows_from,
    store_column_sums,
    tanh,
    tile_plan,
    zeros,
)

_TILE = 2048
_SEARCHED = tl.constexpr(128)


@kernel
def _mutan_rows(
    result: tl.tensor,
    grad: tl.tensor,
    vision: tl.tensor,
    language: tl.tensor,
    image_index: tl.tensor,
    length: float,
    images: Count,
    expressions: Count,
    pixels: Count,
    heads: tl.constexpr,
    channels: tl.constexpr,
    approximate: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The fused pixels; or given their gradient, each one's scale and `radial_share`."""
    # Neighbouring programs have the same pixels, so an image's expressions share them in L2.
    expression = (tl.program_id(0) % expressions).to(tl.int64)
    pixel = rows_from(tl.program_id(0) // expressions * plan.rows, plan)
    channel, exists = columns(0, channels, plan)
    image = tl.load(image_index + expression)
    known, live = (image >= 0) & (image < images), (pixel < pixels) & exists
    # A kernel cannot raise, so an image that does not exist gives NaN.
    total = zeros(plan) + tl.where(known, 0.0, float("nan"))
    for head in tl.static_range(heads):
        seen = read(vision + ((image * pixels + pixel) * heads + head) * channels + channel, live & known)
        total += tanh(seen, approximate) * read(
            language + (expression * heads + head) * channels + channel, exists
        )
    fused, line = tanh(total, approximate), expression * pixels + pixel
    squares = tl.sum(fused * fused, 1, keep_dims=True)
    scale = inverse_norm(squares) * length
    if grad is None:
        tl.store(result + line * channels + channel, fused * scale, live)
    else:
        along = tl.sum(fused * read(grad + line * channels + channel, live), 1, keep_dims=True)
        tl.store(result + 2 * line, scale, pixel < pixels)
        tl.store(result + 2 * line + 1, radial_share(squares, along), pixel < pixels)


@triton.jit
def _expression_range(image_index: tl.tensor, image: tl.tensor, expressions: tl.tensor) -> tl.tuple:
    """From an image's first expression to past its last."""
    first, end = expressions, expressions * 0
    for start in range(0, expressions, _SEARCHED):
        place = start + tl.arange(0, _SEARCHED)
        own = tl.load(image_index + place, place < expressions, other=-1) == image
        first = tl.minimum(first, tl.min(tl.where(own, place, expressions), 0))
        end = tl.maximum(end, tl.max(tl.where(own, place + 1, 0), 0))
    return first, end


@kernel
def _mutan_backward(
    grad_vision: tl.tensor,
    partials: tl.tensor,
    measures: tl.tensor,
    grad: tl.tensor,
    vision: tl.tensor,
    language: tl.tensor,
    image_index: tl.tensor,
    expressions: Count,
    pixels: Count,
    heads: tl.constexpr,
    channels: tl.constexpr,
    approximate: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """One tile of one image: its gradient, and its share of each of its expressions'."""
    blocks, tiles = (channels + plan.channels - 1) // plan.channels, (pixels + plan.rows - 1) // plan.rows
    image, tile = (tl.program_id(0) // blocks // tiles).to(tl.int64), tl.program_id(0) // blocks % tiles
    pixel = rows_from(tile * plan.rows, plan)
    channel, exists = columns(tl.program_id(0) % blocks, channels, plan)
    offsets, live = (image * pixels + pixel) * heads * channels + channel, (pixel < pixels) & exists
    seen, grad_seen = (), ()
    for head in tl.static_range(heads):
        seen += (tanh(read(vision + offsets + head * channels, live), approximate),)
        grad_seen += (zeros(plan),)

    first, end = _expression_range(image_index, image, expressions)
    for number in range(first, end):
        if tl.load(image_index + number) == image:
            expression = tl.cast(number, tl.int64)
            said, line = language + expression * heads * channels + channel, expression * pixels + pixel
            total = zeros(plan)
            for head in tl.static_range(heads):
                total += seen[head] * read(said + head * channels, exists)
            fused = tanh(total, approximate)
            gradient = read(grad + line * channels + channel, live)
            gradient -= read(measures + 2 * line + 1, pixel < pixels) * fused
            gradient *= read(measures + 2 * line, pixel < pixels) * (1 - fused * fused)
            sums, updated = partials + (expression * tiles + tile) * heads * channels + channel, ()
            for head in tl.static_range(heads):
                store_column_sums(sums + head * channels, gradient * seen[head], exists)
                updated += (grad_seen[head] + gradient * read(said + head * channels, exists),)
            grad_seen = updated
    for head in tl.static_range(heads):
        tl.store(
            grad_vision + offsets + head * channels, grad_seen[head] * (1 - seen[head] * seen[head]), live
        )


def _launch_rows(
    result: Tensor, grad: Tensor | None, vision: Tensor, language: Tensor, image_index: Tensor, length: float
) -> None:
    (images, pixels, _), (expressions, heads, channels) = vision.shape, language.shape
    plan = tile_plan(channels, _TILE)
    sizes = (images, expressions, pixels, heads, channels, approximates(vision))
    programs = expressions * ceil_div(pixels, plan.rows)
    launch(_mutan_rows, programs, plan, result, grad, vision, language, image_index, length, *sizes)


def mutan(vision: Tensor, language: Tensor, image_index: Tensor, length: float) -> Tensor:
    fused = vision.new_empty(language.shape[0], vision.shape[1], language.shape[2])
    _launch_rows(fused, None, vision, language, image_index, length)
    return fused


def mutan_backward(
    grad: Tensor, vision: Tensor, language: Tensor, image_index: Tensor, length: float
) -> tuple[Tensor, Tensor]:
    (images, pixels, _), (expressions, heads, channels) = vision.shape, language.shape
    measures = new_floats(vision, expressions, pixels, 2)
    _launch_rows(measures, grad, vision, language, image_index, length)
    plan = tile_plan(channels, _TILE // 2, widest=32)
    tiles = ceil_div(pixels, plan.rows)
    grad_vision, partials = torch.empty_like(vision), new_floats(vision, expressions, tiles, heads, channels)
    tensors = (grad_vision, partials, measures, grad, vision, language, image_index)
    programs = images * tiles * ceil_div(channels, plan.channels)
    launch(
        _mutan_backward, programs, plan, *tensors, expressions, pixels, heads, channels, approximates(vision)
    )
    return grad_vision, partials.sum(1).to(language.dtype)
