"""LSCM Eq. 4-8."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from refseg_fast.ops.backend import Sizes, long_in_bfloat16
from refseg_fast.ops.cases import Draw, Inputs
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import for_product, real_rows, softmax_over_words
from refseg_fast.ops.inputs import (
    boolean_mask,
    check_alike,
    check_per_word,
    follow_autocast,
    score_scale,
    shape_error,
)
from refseg_fast.ops.operator import Operator
from refseg_fast.ops.query_attention import word_attention_case, word_attention_fake, word_attention_sizes


def propagate(
    queries: Tensor,
    keys: Tensor,
    nodes: Tensor,
    parents: Tensor,
    *,
    word_mask: Tensor | None = None,
    alpha: float = 0.1,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Mixes word nodes along a dependency tree.

    Args:
        queries: `[B,T,C]`.
        keys: `[B,T,C]`.
        nodes: `[B,T,D]`.
        parents: integer `[B,T]`, each word's parent as a position along T. A root's is itself or -1.
        word_mask: `[B,T]`, True for a real word.
        alpha: the weight of a pair of words that the tree does not join; a tree's edge has 1.
        scale: multiplies the scores; 1/√C by default.

    Returns:
        `mixed [B,T,D]` = (adjacency + I)·nodes, and `adjacency [B,T,T]`: softmax(scale·queries·keysᵀ) times
        each pair's weight, not renormalised.

    Examples:
        >>> nodes, parents = torch.randn(1, 3, 64), torch.tensor([[2, 2, 2]])  # "the golden dog"
        >>> mixed, adjacency = ops.propagate(nodes, nodes, nodes, parents)
        >>> mixed.shape, adjacency.shape
        (torch.Size([1, 3, 64]), torch.Size([1, 3, 3]))
    """
    queries, keys, nodes = follow_autocast(queries, keys, nodes)
    shape = tuple(queries.shape)
    if len(shape) != 3 or keys.shape != shape or tuple(nodes.shape)[:-1] != shape[:2]:
        raise shape_error(
            "propagate", "queries [B,T,C], keys [B,T,C] and nodes [B,T,D]", queries, keys, nodes
        )
    check_alike("propagate", queries, keys, nodes)
    check_per_word("propagate", "parents", parents, keys)
    if parents.dtype != torch.int64:
        if parents.is_floating_point() or parents.is_complex() or parents.dtype == torch.bool:
            raise TypeError(f"propagate needs integer parents, got {parents.dtype}")
        parents = parents.long()
    word_mask = boolean_mask("propagate", word_mask, keys)
    return _OPERATOR(queries, keys, nodes, parents, word_mask, float(alpha), score_scale(scale, shape[2]))


def tree_adjacency(
    queries: Tensor,
    keys: Tensor,
    parents: Tensor,
    *,
    word_mask: Tensor | None = None,
    alpha: float = 0.1,
    scale: float | None = None,
) -> Tensor:
    """The adjacency `[B,T,T]` of `propagate` alone, from `queries` and `keys` `[B,T,C]` and `parents [B,T]`.

    Examples:
        >>> nodes, parents = torch.zeros(1, 3, 8), torch.tensor([[2, 2, 2]])
        >>> ops.tree_adjacency(nodes, nodes, parents)[0, 0]  # Only word 2 is joined to word 0.
        tensor([0.0333, 0.0333, 0.3333])
    """
    no_nodes = queries.detach()[..., :0]
    return propagate(queries, keys, no_nodes, parents, word_mask=word_mask, alpha=alpha, scale=scale)[1]


def _formula(
    queries: Tensor,
    keys: Tensor,
    nodes: Tensor,
    parents: Tensor,
    word_mask: Tensor | None,
    alpha: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    softmax = softmax_over_words(real_rows(queries, word_mask), keys, word_mask, scale)
    positions = torch.arange(parents.shape[1], device=parents.device)
    is_child = (parents[:, :, None] == positions) & (positions[:, None] != positions)
    adjacency = real_rows(torch.where(is_child | is_child.mT, softmax, softmax * alpha), word_mask)
    real_nodes = for_product(real_rows(nodes, word_mask))
    mixed = real_rows(torch.baddbmm(real_nodes, adjacency, real_nodes), word_mask)
    return mixed.to(nodes.dtype), adjacency.to(nodes.dtype)


def _sizes(
    queries: Tensor,
    keys: Tensor,
    nodes: Tensor,
    parents: Any = None,
    word_mask: Any = None,
    *_: Any,
    **__: Any,
) -> Sizes:
    return word_attention_sizes(queries, keys, nodes, word_mask)


def _case(draw: Draw) -> Inputs:
    inputs, options = word_attention_case(dataclasses.replace(draw, rows=draw.words, heads=None))
    return [*inputs, draw.integers(-1, draw.words, draw.batch, draw.words)], options


_OPERATOR = Operator(
    "propagate",
    differentiable=["queries", "keys", "nodes"],
    others=["Tensor parents", "Tensor? word_mask"],
    options=["float alpha", "float scale"],
    results=["mixed", "adjacency"],
    formula=_formula,
    fake=word_attention_fake,
    sizes=_sizes,
    cases={"propagate": _case},
    kernels={"cpu": Kernel(long_in_bfloat16(40)), "cuda": Kernel(), "triton": Kernel()},
)
