"""The pointwise part of LSCM's ConvLSTM, in three passes each way.

A layer norm needs sums over a whole sample before the chain can go on. So each pass goes through the chain
from its start as far as the next sums, and leaves its share of those for the next pass to add up. Nothing
else is stored in between, and what a pass does not use, the compiler drops.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.conv_lstm_cell import NORM_EPSILON
from refseg_fast.ops.triton.launch import Count, ceil_div, kernel, launch, new_floats, processors
from refseg_fast.ops.triton.plans import Plan
from refseg_fast.ops.triton.pointwise import (
    approximates,
    columns,
    read,
    rows_from,
    sigmoid,
    store_column_sums,
    tanh,
    tile_plan,
    zeros,
)

# The five norms: the candidate, the input, forget and output gates, and the new cell.
_J, _I, _F, _O, _C, _NORMS = (tl.constexpr(number) for number in range(6))
# Rows of the parameters, counted from the norm's number.
_BIAS, _PEEPHOLE, _PARAMETERS = tl.constexpr(5), tl.constexpr(9), tl.constexpr(13)
_EPSILON = tl.constexpr(NORM_EPSILON)
# The most programs for one sample, as each of them adds up all the others' sums.
_SLOTS = tl.constexpr(512)
_PROGRAMS_PER_PROCESSOR = 3


class Chain(NamedTuple):
    """A tile on its way through the cell. `inputs` and `standard` hold each norm's x and x̂."""

    cell: tl.tensor
    inputs: tl.tuple
    standard: tl.tuple
    j: tl.tensor
    i: tl.tensor
    f: tl.tensor
    o: tl.tensor
    next_cell: tl.tensor
    squashed: tl.tensor


@triton.jit
def _position(parts: tl.tensor, channels: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    """This program's sample, its slot, the sample's slots, its part of the rows, and its channels."""
    blocks: tl.constexpr = (channels + plan.channels - 1) // plan.channels
    slots = parts * blocks
    slot = tl.program_id(0) % slots
    channel, exists = columns(slot % blocks, channels, plan)
    return (tl.program_id(0) // slots).to(tl.int64), slot, slots, slot // blocks, channel, exists


@triton.jit
def _parameters(parameters: tl.tensor, exists: tl.tensor, channels: tl.constexpr) -> tl.tuple:
    rows = ()
    for row in tl.static_range(_PARAMETERS):
        rows += (read(parameters + row * channels, exists),)
    return rows


@triton.jit
def _store_sums(
    sums: tl.tensor,
    sample: tl.tensor,
    norm: tl.constexpr,
    slot: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    """`sums` is `[B, norms, 2, slots]`."""
    places = sums + (sample * _NORMS + norm) * 2 * _SLOTS + slot
    tl.store(places, tl.sum(first.to(sums.dtype.element_ty)))
    tl.store(places + _SLOTS, tl.sum(second.to(sums.dtype.element_ty)))


@triton.jit
def _means(
    sums: tl.tensor, sample: tl.tensor, norm: tl.constexpr, slots: tl.tensor, count: tl.tensor
) -> tl.tuple:
    slot = tl.arange(0, _SLOTS)
    places = sums + (sample * _NORMS + norm) * 2 * _SLOTS + slot
    first, second = (
        tl.load(places, slot < slots, other=0.0),
        tl.load(places + _SLOTS, slot < slots, other=0.0),
    )
    return tl.sum(first, 0) / count, tl.sum(second, 0) / count


@triton.jit
def _normed(x: tl.tensor, norm: tl.constexpr, statistics: tl.tuple, p: tl.tuple) -> tl.tuple:
    standard = (x - statistics[norm][0]) * statistics[norm][1]
    return standard, standard * p[norm] + p[_BIAS + norm]


@triton.jit
def _chain(
    gates: tl.tensor,
    cells: tl.tensor,
    live: tl.tensor,
    statistics: tl.tuple,
    p: tl.tuple,
    channels: tl.constexpr,
    approximate: tl.constexpr,
) -> Chain:
    cell = read(cells, live)
    x_j = read(gates, live)
    x_i = read(gates + _I * channels, live) + p[_PEEPHOLE + _I] * cell
    x_f = read(gates + _F * channels, live) + p[_PEEPHOLE + _F] * cell
    standard_j, j = _normed(x_j, _J, statistics, p)
    standard_i, i = _normed(x_i, _I, statistics, p)
    standard_f, f = _normed(x_f, _F, statistics, p)
    j, i, f = tanh(j, approximate), sigmoid(i, approximate), sigmoid(f + 1, approximate)
    x_c = tl.where(live, f * cell + i * j, 0.0)
    x_o = read(gates + _O * channels, live) + p[_PEEPHOLE + _O] * x_c
    standard_o, o = _normed(x_o, _O, statistics, p)
    standard_c, next_cell = _normed(x_c, _C, statistics, p)
    standard = (standard_j, standard_i, standard_f, standard_o, standard_c)
    squashed = tanh(next_cell, approximate)
    return Chain(
        cell, (x_j, x_i, x_f, x_o, x_c), standard, j, i, f, sigmoid(o, approximate), next_cell, squashed
    )


@triton.jit
def _added(totals: tl.tuple, terms: tl.tuple) -> tl.tuple:
    result = ()
    for index in tl.static_range(len(totals)):
        result += (totals[index] + terms[index],)
    return result


@triton.jit
def _products(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    result = ()
    for index in tl.static_range(len(left)):
        result += (left[index] * right[index],)
    return result


@kernel
def _cell_forward(
    hidden: tl.tensor,
    next_cell: tl.tensor,
    kept: tl.tensor,
    sums: tl.tensor,
    gates: tl.tensor,
    cell: tl.tensor,
    parameters: tl.tensor,
    pixels: Count,
    parts: Count,
    known: tl.constexpr,
    summed: tl.constexpr,
    channels: tl.constexpr,
    approximate: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The norms below `known` have their sums. It makes those below `summed`, or else the results."""
    sample, slot, slots, part, channel, exists = _position(parts, channels, plan)
    p, statistics = _parameters(parameters + channel, exists, channels), ()
    for norm in tl.static_range(_NORMS):
        mean, inverse = 0.0, 0.0
        if norm < known:
            # In float64, as the variance is a difference.
            mean, mean_square = _means(sums, sample, norm, slots, pixels.to(tl.float64) * channels)
            variance = tl.maximum((mean_square - mean * mean).to(tl.float32), 0.0)
            mean, inverse = mean.to(tl.float32), tl.rsqrt(variance + _EPSILON)
        if known == _NORMS:
            tl.store(kept + (sample * _NORMS + norm) * 2, mean, slot == 0)
            tl.store(kept + (sample * _NORMS + norm) * 2 + 1, inverse, slot == 0)
        statistics += ((mean, inverse),)

    zero = zeros(plan)
    totals, squares = (zero, zero, zero, zero, zero), (zero, zero, zero, zero, zero)
    for start in tl.range(part * plan.rows, pixels, parts * plan.rows, num_stages=plan.stages):
        pixel = rows_from(start, plan)
        line, live = (sample * pixels + pixel) * channels, (pixel < pixels) & exists
        c = _chain(
            gates + 4 * line + channel, cell + line + channel, live, statistics, p, channels, approximate
        )
        totals, squares = _added(totals, c.inputs), _added(squares, _products(c.inputs, c.inputs))
        if known == _NORMS:
            tl.store(hidden + line + channel, c.o * c.squashed, live)
            tl.store(next_cell + line + channel, c.next_cell, live)
    for norm in tl.static_range(known, summed):
        _store_sums(sums, sample, norm, slot, totals[norm], squares[norm])


@triton.jit
def _through_norm(
    gradient: tl.tensor, norm: tl.constexpr, c: Chain, statistics: tl.tuple, p: tl.tuple, live: tl.tensor
) -> tl.tensor:
    """From the gradient of a norm's result to its input's."""
    _, inverse, mean_gradient, mean_projection = statistics[norm]
    return tl.where(
        live, (gradient * p[norm] - mean_gradient - c.standard[norm] * mean_projection) * inverse, 0.0
    )


@kernel
def _cell_backward(
    grad_gates: tl.tensor,
    grad_cell: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    grad_hidden: tl.tensor,
    grad_next_cell: tl.tensor,
    kept: tl.tensor,
    gates: tl.tensor,
    cell: tl.tensor,
    parameters: tl.tensor,
    pixels: Count,
    parts: Count,
    known: tl.constexpr,
    summed: tl.constexpr,
    channels: tl.constexpr,
    approximate: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The norms from `known` on have their sums. It makes those from `summed` on, or else the gradients."""
    sample, slot, slots, part, channel, exists = _position(parts, channels, plan)
    p, statistics = _parameters(parameters + channel, exists, channels), ()
    for norm in tl.static_range(_NORMS):
        means = (0.0, 0.0)
        if norm >= known:
            means = _means(sums, sample, norm, slots, pixels.to(tl.float32) * channels)
        pair = kept + (sample * _NORMS + norm) * 2
        statistics += ((tl.load(pair), tl.load(pair + 1), means[0], means[1]),)

    zero = zeros(plan)
    grad_biases, grad_gains = (zero, zero, zero, zero, zero), (zero, zero, zero, zero, zero)
    grad_peepholes = (zero, zero, zero)
    for start in tl.range(part * plan.rows, pixels, parts * plan.rows, num_stages=plan.stages):
        pixel = rows_from(start, plan)
        line, live = (sample * pixels + pixel) * channels, (pixel < pixels) & exists
        c = _chain(
            gates + 4 * line + channel, cell + line + channel, live, statistics, p, channels, approximate
        )
        given = read(grad_hidden + line + channel, live)
        normed_c = read(grad_next_cell + line + channel, live) + given * c.o * (1 - c.squashed * c.squashed)
        normed_o = given * c.squashed * c.o * (1 - c.o)
        grad_o = _through_norm(normed_o, _O, c, statistics, p, live)
        grad_c = _through_norm(normed_c, _C, c, statistics, p, live) + grad_o * p[_PEEPHOLE + _O]
        normed_j = grad_c * c.i * (1 - c.j * c.j)
        normed_i = grad_c * c.j * c.i * (1 - c.i)
        normed_f = grad_c * c.cell * c.f * (1 - c.f)
        grad_i = _through_norm(normed_i, _I, c, statistics, p, live)
        grad_f = _through_norm(normed_f, _F, c, statistics, p, live)

        normed = (normed_j, normed_i, normed_f, normed_o, normed_c)
        grad_biases, grad_gains = (
            _added(grad_biases, normed),
            _added(grad_gains, _products(normed, c.standard)),
        )
        grad_peepholes = _added(grad_peepholes, (grad_i * c.cell, grad_f * c.cell, grad_o * c.inputs[_C]))
        if known == 0:
            results = (_through_norm(normed_j, _J, c, statistics, p, live), grad_i, grad_f, grad_o)
            for gate in tl.static_range(4):
                tl.store(grad_gates + 4 * line + gate * channels + channel, results[gate], live)
            peeped = grad_i * p[_PEEPHOLE + _I] + grad_f * p[_PEEPHOLE + _F]
            tl.store(grad_cell + line + channel, grad_c * c.f + peeped, live)

    places = partials + (sample * parts + part) * _PARAMETERS * channels + channel
    for norm in tl.static_range(summed, known):
        grad_bias, grad_gain = (
            tl.sum(grad_biases[norm], 0, keep_dims=True),
            tl.sum(grad_gains[norm], 0, keep_dims=True),
        )
        tl.store(places + norm * channels, grad_gain, exists)
        tl.store(places + (_BIAS + norm) * channels, grad_bias, exists)
        _store_sums(sums, sample, norm, slot, grad_bias * p[norm], grad_gain * p[norm])
    if known == 0:
        for norm in tl.static_range(_I, _C):
            store_column_sums(places + (_PEEPHOLE + norm) * channels, grad_peepholes[norm - _I], exists)


def _shares(cell: Tensor) -> tuple[int, int, Plan]:
    """How many programs there are, into how many parts they cut a sample's pixels, and their tiles."""
    batch, pixels, channels = cell.shape
    plan = tile_plan(channels, 512, widest=128, stages=3)
    blocks = ceil_div(channels, plan.channels)
    slots = min(_PROGRAMS_PER_PROCESSOR * processors(cell) // batch, _SLOTS.value)
    parts = min(max(slots // blocks, 1), ceil_div(pixels, plan.rows))
    return batch * parts * blocks, parts, plan


def conv_lstm_cell(gates: Tensor, cell: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (batch, pixels, channels), (programs, parts, plan) = cell.shape, _shares(cell)
    results = (torch.empty_like(cell), torch.empty_like(cell), new_floats(cell, batch, 5, 2))
    sums = cell.new_empty(batch, 5, 2, _SLOTS.value, dtype=torch.float64)
    for known, summed in ((0, 3), (3, 5), (5, 5)):
        written = results if known == summed else (None, None, None)
        sizes = (pixels, parts, known, summed, channels, approximates(cell))
        launch(_cell_forward, programs, plan, *written, sums, gates, cell, parameters, *sizes)
    return results


def conv_lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_next_cell: Tensor | None,
    grad_statistics: Tensor | None,
    statistics: Tensor,
    gates: Tensor,
    cell: Tensor,
    parameters: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, pixels, channels), (programs, parts, plan) = cell.shape, _shares(cell)
    given = [torch.zeros_like(cell) if grad is None else grad for grad in (grad_hidden, grad_next_cell)]
    results = (torch.empty_like(gates), torch.empty_like(cell))
    partials = new_floats(cell, batch * parts, *parameters.shape[1:])
    tensors = (
        partials,
        new_floats(cell, batch, 5, 2, _SLOTS.value),
        *given,
        statistics,
        gates,
        cell,
        parameters,
    )
    for known, summed in ((5, 3), (3, 0), (0, 0)):
        written = results if known == summed else (None, None)
        sizes = (pixels, parts, known, summed, channels, approximates(cell))
        launch(_cell_backward, programs, plan, *written, *tensors, *sizes)
    return *results, partials.sum(0, keepdim=True)
