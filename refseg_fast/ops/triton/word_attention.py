"""Softmax over words: query_attention (VLT Eq. 2-3) and, with a tree, propagate (LSCM Eq. 4-8).

Tables are `[words, queries]`, and hold every word at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton.arguments import (
    AlignedFloats,
    Count,
    Elements,
    Mask,
    Number,
    Rows,
    Split,
    Tree,
    ceil_div,
    new_floats,
    new_rows,
    read_gradient,
    read_rows,
    result_of,
    split_rows,
)
from refseg_fast.ops.triton.launch import kernel, launcher_for
from refseg_fast.ops.triton.merge import merge, sums_of
from refseg_fast.ops.triton.tiles import (
    Tile,
    dots,
    earlier_sums,
    factor_of,
    load,
    next_rows,
    product,
    real_words,
    row_range,
    store,
    tile_of,
)

_PROGRAMS_PER_PROCESSOR = 2


@triton.jit
def _live_queries(mask: Mask, tree: Tree, batch: tl.tensor, query: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The queries that have a result. With a tree, they are words and may be padding."""
    return inside & (real_words(mask, batch, query) | (tree.given == 0))


@triton.jit
def _softmax(keys: Tile, queries: Tile, scale: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    real = keys.real[:, None]
    scores = tl.where(real, dots(keys, queries, plan) * scale, -float("inf"))
    terms = tl.exp(scores - tl.max(scores, 0)[None, :])
    # Selecting also clears the NaN of a sentence with no real word.
    return tl.where(real & queries.real[None, :], terms * (1 / tl.sum(terms, 0))[None, :], 0.0)


@triton.jit
def _parents(tree: Tree, batch: tl.tensor, word: tl.tensor, real: tl.tensor) -> tl.tensor:
    places = tree.data + batch * tree.batch_stride + word.to(tl.int64) * tree.word_stride
    return tl.load(places, real & (tree.given != 0), other=-1)


@triton.jit
def _tree_tables(
    tree: Tree, batch: tl.tensor, word: tl.tensor, real: tl.tensor, query: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """Each pair's weight, and the identity. Without a tree they are ones and zeros."""
    same = word[:, None] == query[None, :]
    edge = _parents(tree, batch, word, real)[:, None] == query[None, :]
    edge |= _parents(tree, batch, query, live)[None, :] == word[:, None]
    identity = same & real[:, None] & (tree.given != 0)
    return tl.where(edge & ~same, 1.0, tree.alpha), identity.to(tl.float32)


@triton.jit
def _weight_offsets(
    sample: tl.tensor, word: tl.tensor, words: tl.tensor, query: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """Where a table lies in a contiguous `[samples,Q,T]` tensor."""
    return ((sample * queries + query) * words)[None, :] + word[:, None]


@triton.jit
def _spread(table: tl.tensor, words: Tile, target: Tile, live: tl.tensor, plan: tl.constexpr) -> None:
    factor = factor_of(tl.trans(table), words)
    for start in range(0, target.channels, plan.channels):
        store(target, start, tl.where(live[:, None], product(factor, load(words, start, plan), plan), 0.0))


@triton.jit
def _collect(
    table: tl.tensor,
    rows: Tile,
    sums: Tile,
    later: tl.tensor,
    target: Tile,
    whole: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Adds table · rows to the partial sums or, if this tile is the `whole` sample, writes it to `target`."""
    factor, earlier = factor_of(table, rows), earlier_sums(sums, later)
    # Masks choose between the two. A branch here crashes Triton 3.6's pipeliner on sm_90.
    partial = Tile(sums.starts, sums.real & ~whole, sums.channels)
    final = Tile(target.starts, target.real & whole, target.channels)
    for start in tl.range(0, target.channels, plan.channels, num_stages=plan.stages):
        total = product(factor, load(rows, start, plan), plan) + load(earlier, start, plan)
        store(partial, start, total)
        store(final, start, tl.where(sums.real[:, None], total, 0.0))


@kernel("word_attention")
def _word_attention(
    output: Rows,
    weights: Elements,
    queries: Rows,
    keys: Rows,
    values: Rows,
    tree: Tree,
    mask: Mask,
    heads: Count,
    query_count: Count,
    scale: Number,
    plan: tl.constexpr,
) -> None:
    tiles = (query_count + plan.rows - 1) // plan.rows
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = sample // heads, sample % heads
    word, query = tl.arange(0, plan.words), tl.program_id(0) % tiles * plan.rows + tl.arange(0, plan.rows)
    real, inside = real_words(mask, batch, word), query < query_count
    live = _live_queries(mask, tree, batch, query, inside)

    key_tile = tile_of(keys, batch, head, word, real)
    table = _softmax(key_tile, tile_of(queries, batch, head, query, live), scale, plan)
    pair_weights, identity = _tree_tables(tree, batch, word, real, query, live)
    table *= pair_weights
    places = weights + _weight_offsets(sample, word, mask.words, query, query_count)
    tl.store(places, table, (word < mask.words)[:, None] & inside[None, :])
    target = tile_of(output, batch, head, query, inside)
    _spread(table + identity, tile_of(values, batch, head, word, real), target, live, plan)


@kernel("word_attention")
def _word_attention_backward(
    grad_queries: Rows,
    grad_keys: Rows,
    grad_values: Rows,
    key_buffer: AlignedFloats,
    value_buffer: AlignedFloats,
    grad_output: Rows,
    grad_weights: Elements,
    has_grad_weights: Count,
    queries: Rows,
    keys: Rows,
    values: Rows,
    tree: Tree,
    mask: Mask,
    heads: Count,
    split: Split,
    scale: Number,
    plan: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    sample = slot // split.parts
    batch, head = sample // heads, sample % heads
    word = tl.arange(0, plan.words)
    real, present = real_words(mask, batch, word), word < mask.words
    key_tile, whole = tile_of(keys, batch, head, word, real), split.rows <= plan.rows
    first, end = row_range(split, tl.program_id(0) % split.parts)
    for start in range(first, end, split.step):
        query, inside = next_rows(split, start, end, plan)
        live = _live_queries(mask, tree, batch, query, inside)
        query_tile = tile_of(queries, batch, head, query, live)
        gradient_tile = tile_of(grad_output, batch, head, query, live)
        # Recomputed: the stored weights are rounded, and the tree may have zeroed some.
        softmax = _softmax(key_tile, query_tile, scale, plan)
        pair_weights, identity = _tree_tables(tree, batch, word, real, query, live)
        weights = softmax * pair_weights

        sums = sums_of(value_buffer, slot, word, real, mask.words, values.channels)
        target = tile_of(grad_values, batch, head, word, present)
        _collect(weights + identity, gradient_tile, sums, start > first, target, whole, plan)

        pairs = real[:, None] & live[None, :]
        table = dots(tile_of(values, batch, head, word, real), gradient_tile, plan)
        places = grad_weights + _weight_offsets(sample, word, mask.words, query, split.rows)
        table += tl.load(places, pairs & (has_grad_weights != 0), other=0.0).to(tl.float32)
        table = tl.where(pairs, table * weights, 0.0)
        table = tl.where(pairs, (table - softmax * tl.sum(table, 0)[None, :]) * scale, 0.0)

        sums = sums_of(key_buffer, slot, word, real, mask.words, keys.channels)
        target = tile_of(grad_keys, batch, head, word, present)
        _collect(table, query_tile, sums, start > first, target, whole, plan)
        _spread(table, key_tile, tile_of(grad_queries, batch, head, query, inside), live, plan)


def propagate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    parents: Tensor | None,
    word_mask: Tensor | None,
    alpha: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Without parents, this is query_attention."""
    launcher = launcher_for(keys)
    leading, (words, value_channels) = tuple(queries.shape)[:-1], tuple(values.shape)[-2:]
    heads = leading[1] if len(leading) == 3 else 1
    output, weights = new_rows(queries, leading, value_channels), queries.new_empty((*leading, words))
    launcher.run(
        _word_attention,
        leading[0] * heads * ceil_div(leading[-1], launcher.plans.word_attention.rows),
        output,
        weights,
        read_rows(queries),
        read_rows(keys),
        read_rows(values),
        launcher.tree(parents, alpha),
        launcher.mask(word_mask, words),
        heads,
        leading[-1],
        scale,
    )
    return result_of(output, value_channels), weights


def propagate_backward(
    grad_output: Tensor | None,
    grad_weights: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    parents: Tensor | None,
    word_mask: Tensor | None,
    alpha: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    launcher = launcher_for(keys)
    query_shape, value_shape = tuple(queries.shape), tuple(values.shape)
    (query_count, channels), (words, value_channels) = query_shape[-2:], value_shape[-2:]
    heads = query_shape[1] if len(query_shape) == 4 else 1
    samples, tile_rows = query_shape[0] * heads, launcher.plans.word_attention.rows
    programs = _PROGRAMS_PER_PROCESSOR * launcher.card.processors // samples
    split = split_rows(query_count, programs, tile_rows, tile_rows)
    mask = launcher.mask(word_mask, words)

    grad_queries = new_rows(queries, query_shape[:-1], channels)
    grad_keys = new_rows(queries, value_shape[:-1], channels)
    grad_values = new_rows(queries, value_shape[:-1], value_channels)
    # One tile of queries gives the words' gradients outright. More go through partial sums.
    whole = query_count <= tile_rows
    key_buffer = value_buffer = launcher.no_floats
    if not whole:
        key_buffer = new_floats(queries, samples, split.parts, words, grad_keys.channels)
        value_buffer = new_floats(queries, samples, split.parts, words, grad_values.channels)
    launcher.run(
        _word_attention_backward,
        samples * split.parts,
        grad_queries,
        grad_keys,
        grad_values,
        key_buffer,
        value_buffer,
        read_gradient(grad_output, grad_queries),
        *((grad_queries.data, 0) if grad_weights is None else (grad_weights.contiguous(), 1)),
        read_rows(queries),
        read_rows(keys),
        read_rows(values),
        launcher.tree(parents, alpha),
        mask,
        heads,
        split,
        scale,
    )
    if not whole:
        merge(launcher, grad_keys, key_buffer, mask, heads)
        merge(launcher, grad_values, value_buffer, mask, heads)
    return (
        result_of(grad_queries, channels),
        result_of(grad_keys, channels),
        result_of(grad_values, value_channels),
    )


def query_attention(
    queries: Tensor, keys: Tensor, values: Tensor, word_mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    return propagate(queries, keys, values, None, word_mask, 1.0, scale)


def query_attention_backward(
    grad_output: Tensor | None,
    grad_weights: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    word_mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return propagate_backward(grad_output, grad_weights, queries, keys, values, None, word_mask, 1.0, scale)
