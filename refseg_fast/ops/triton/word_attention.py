"""Softmax over words: query_attention (VLT Eq. 2-3) and, with a tree, propagate (LSCM Eq. 4-8).

Tables are `[words, queries]`, and hold every word at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.launch import (
    Count,
    ceil_div,
    count_parts,
    kernel,
    launch,
    new_floats,
    plans_of,
    processors,
)
from refseg_fast.ops.triton.merge import merge
from refseg_fast.ops.triton.tiles import (
    Tile,
    collect,
    dots,
    load,
    multiplier_of,
    next_rows,
    product,
    real_words,
    row_range,
    store,
    tile_of,
)

_PROGRAMS_PER_PROCESSOR = 2


@triton.jit
def _live_queries(
    mask: tl.tensor,
    parents: tl.tensor,
    batch: tl.tensor,
    query: tl.tensor,
    inside: tl.tensor,
    words: tl.tensor,
) -> tl.tensor:
    """The queries that have a result. With a tree, they are words and may be padding."""
    if parents is not None:
        inside &= real_words(mask, batch, query, words)
    return inside


@triton.jit
def _softmax(keys: Tile, queries: Tile, scale: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    real = keys.real[:, None]
    scores = tl.where(real, dots(keys, queries, plan) * scale, -float("inf"))
    terms = tl.exp(scores - tl.max(scores, 0)[None, :])
    # Selecting also clears the NaN of a sentence with no real word.
    return tl.where(real & queries.real[None, :], terms * (1 / tl.sum(terms, 0))[None, :], 0.0)


@triton.jit
def _tree_tables(
    parents: tl.tensor,
    alpha: tl.tensor,
    first: tl.tensor,
    word: tl.tensor,
    real: tl.tensor,
    query: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """Each pair's weight, and the identity. Without a tree they are one and zero."""
    weights, identity = 1.0, 0.0
    if parents is not None:
        same = word[:, None] == query[None, :]
        edge = tl.load(parents + first + word, real, other=-1)[:, None] == query[None, :]
        edge |= tl.load(parents + first + query, live, other=-1)[None, :] == word[:, None]
        weights, identity = tl.where(edge & ~same, 1.0, alpha), (same & real[:, None]).to(tl.float32)
    return weights, identity


@triton.jit
def _weight_offsets(
    sample: tl.tensor, word: tl.tensor, words: tl.tensor, query: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """Where a table lies in a contiguous `[samples,Q,T]` tensor."""
    return ((sample * queries + query) * words)[None, :] + word[:, None]


@triton.jit
def _spread(table: tl.tensor, words: Tile, target: Tile, live: tl.tensor, plan: tl.constexpr) -> None:
    multiplier = multiplier_of(tl.trans(table), words)
    for start in range(0, target.channels, plan.channels):
        store(
            target, start, tl.where(live[:, None], product(multiplier, load(words, start, plan), plan), 0.0)
        )


@triton.jit
def _collect(
    table: tl.tensor,
    rows: Tile,
    result: tl.tensor,
    slot: tl.tensor,
    word: tl.tensor,
    real: tl.tensor,
    words: tl.tensor,
    later: tl.tensor,
    whole: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Adds table · rows to a slot of partial sums or, for a tile that is the `whole` sample, stores it."""
    if whole:
        target = tile_of(result, slot, words, word, word < words, rows.channels)
        _spread(tl.trans(table), rows, target, real, plan)
    else:
        collect(table, rows, tile_of(result, slot, words, word, real, rows.channels), later, 1.0, plan)


@kernel
def _word_attention(
    output: tl.tensor,
    weights: tl.tensor,
    query_rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parents: tl.tensor,
    mask: tl.tensor,
    alpha: float,
    scale: float,
    heads: Count,
    queries: Count,
    words: Count,
    channels: tl.constexpr,
    value_channels: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    tiles = (queries + plan.rows - 1) // plan.rows
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    word, query = tl.arange(0, plan.words), tl.program_id(0) % tiles * plan.rows + tl.arange(0, plan.rows)
    real, inside = real_words(mask, sample // heads, word, words), query < queries
    live = _live_queries(mask, parents, sample, query, inside, words)

    key_tile = tile_of(keys, sample, words, word, real, channels)
    table = _softmax(key_tile, tile_of(query_rows, sample, queries, query, live, channels), scale, plan)
    pair_weights, identity = _tree_tables(parents, alpha, sample * words, word, real, query, live)
    table *= pair_weights
    places = weights + _weight_offsets(sample, word, words, query, queries)
    tl.store(places, table, (word < words)[:, None] & inside[None, :])
    target = tile_of(output, sample, queries, query, inside, value_channels)
    _spread(table + identity, tile_of(values, sample, words, word, real, value_channels), target, live, plan)


@kernel
def _word_attention_backward(
    grad_queries: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    grad_output: tl.tensor,
    grad_weights: tl.tensor,
    query_rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parents: tl.tensor,
    mask: tl.tensor,
    alpha: float,
    scale: float,
    heads: Count,
    queries: Count,
    words: Count,
    parts: Count,
    channels: tl.constexpr,
    value_channels: tl.constexpr,
    whole: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Unless one tile is the `whole` sample, the keys' and values' gradients are buffers of partial sums."""
    slot = tl.program_id(0).to(tl.int64)
    sample, word = slot // parts, tl.arange(0, plan.words)
    real = real_words(mask, sample // heads, word, words)
    key_tile = tile_of(keys, sample, words, word, real, channels)
    first, end, step = row_range(queries, parts, tl.program_id(0) % parts, plan)
    for start in range(first, end, step):
        query, inside = next_rows(start, step, end, plan)
        live = _live_queries(mask, parents, sample, query, inside, words)
        query_tile = tile_of(query_rows, sample, queries, query, live, channels)
        gradient_tile = tile_of(grad_output, sample, queries, query, live, value_channels)
        # Recomputed: the stored weights are rounded, and the tree may have zeroed some.
        softmax = _softmax(key_tile, query_tile, scale, plan)
        pair_weights, identity = _tree_tables(parents, alpha, sample * words, word, real, query, live)
        weights, later = softmax * pair_weights, start > first
        _collect(weights + identity, gradient_tile, grad_values, slot, word, real, words, later, whole, plan)

        pairs = real[:, None] & live[None, :]
        table = dots(tile_of(values, sample, words, word, real, value_channels), gradient_tile, plan)
        if grad_weights is not None:
            places = grad_weights + _weight_offsets(sample, word, words, query, queries)
            table += tl.load(places, pairs, other=0.0).to(tl.float32)
        table = tl.where(pairs, table * weights, 0.0)
        table = tl.where(pairs, (table - softmax * tl.sum(table, 0)[None, :]) * scale, 0.0)

        _collect(table, query_tile, grad_keys, slot, word, real, words, later, whole, plan)
        _spread(table, key_tile, tile_of(grad_queries, sample, queries, query, inside, channels), live, plan)


def propagate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    parents: Tensor | None,
    mask: Tensor | None,
    alpha: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Without parents, this is query_attention."""
    (*leading, channels), (words, value_channels) = queries.shape, values.shape[-2:]
    heads, plan = leading[1] if len(leading) == 3 else 1, plans_of(keys).word_attention
    output, weights = queries.new_empty(*leading, value_channels), queries.new_empty(*leading, words)
    programs = leading[0] * heads * ceil_div(leading[-1], plan.rows)
    inputs = (queries, keys, values, parents, mask, alpha, scale, heads, leading[-1], words)
    launch(_word_attention, programs, plan, output, weights, *inputs, channels, value_channels)
    return output, weights


def propagate_backward(
    grad_output: Tensor | None,
    grad_weights: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    parents: Tensor | None,
    mask: Tensor | None,
    alpha: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (*leading, channels), (words, value_channels) = queries.shape, values.shape[-2:]
    heads, plan = leading[1] if len(leading) == 3 else 1, plans_of(keys).word_attention
    samples, query_count = leading[0] * heads, leading[-1]
    parts = count_parts(query_count, _PROGRAMS_PER_PROCESSOR * processors(keys) // samples, plan.rows)
    if grad_output is None:
        grad_output = queries.new_zeros(*leading, value_channels)
    grad_queries, grad_keys, grad_values = (torch.empty_like(t) for t in (queries, keys, values))
    # One tile of queries gives the words' gradients outright. More go through partial sums.
    whole = query_count <= plan.rows
    sums = [g if whole else new_floats(g, samples, parts, *g.shape[-2:]) for g in (grad_keys, grad_values)]
    tensors = (grad_queries, *sums, grad_output, grad_weights, queries, keys, values, parents, mask)
    sizes = (heads, query_count, words, parts, channels, value_channels, whole)
    launch(_word_attention_backward, samples * parts, plan, *tensors, alpha, scale, *sizes)
    if not whole:
        merge(grad_keys, sums[0], mask, heads)
        merge(grad_values, sums[1], mask, heads)
    return grad_queries, grad_keys, grad_values


def query_attention(
    queries: Tensor, keys: Tensor, values: Tensor, word_mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    return propagate(queries, keys, values, None, word_mask, 1.0, scale)


def query_attention_backward(
    grad_output: Tensor | None,
    grad_weights: Tensor | None,
    _weights: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    word_mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return propagate_backward(grad_output, grad_weights, queries, keys, values, None, word_mask, 1.0, scale)
