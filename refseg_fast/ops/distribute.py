"""LSCM Eq. 9."""

import functools

import torch
from torch import Tensor

from refseg_fast.ops.backend import Sizes, in_float32, long_in_bfloat16
from refseg_fast.ops.cases import Draw, Inputs
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import for_product, normalized, real_rows, widened
from refseg_fast.ops.inputs import boolean_mask, check_alike, follow_autocast, shape_error
from refseg_fast.ops.operator import Operator


def distribute(
    attention: Tensor, nodes: Tensor, *, word_mask: Tensor | None = None, normalize: bool = False
) -> Tensor:
    """Hands the word nodes back to the pixels.

    Args:
        attention: `[B,T,N]`, in float32 or the nodes' dtype.
        nodes: `[B,T,C]`.
        word_mask: `[B,T]`, True for a real word.
        normalize: divides each pixel by max(its L2 norm, 1e-6).

    Returns:
        `pixels [B,N,C]` = attentionᵀ·nodes, in the nodes' dtype.

    Examples:
        >>> ops.distribute(torch.rand(2, 5, 100), torch.randn(2, 5, 64)).shape
        torch.Size([2, 100, 64])
    """
    (nodes,) = follow_autocast(nodes)
    a, n = attention.shape, nodes.shape
    if len(a) != 3 or len(n) != 3 or a[0] != n[0] or a[1] != n[1]:
        raise shape_error("distribute", "attention [B,T,N] and nodes [B,T,C]", attention, nodes)
    if attention.dtype in (torch.bfloat16, torch.float16):
        attention = attention.float()
    if attention.dtype != torch.float32 or attention.device != nodes.device or not nodes.is_floating_point():
        check_alike("distribute", attention, nodes)
    return _OPERATOR(attention, nodes, boolean_mask("distribute", word_mask, nodes), bool(normalize))


def _formula(attention: Tensor, nodes: Tensor, word_mask: Tensor | None, normalize: bool) -> Tensor:
    # A norm would magnify what rounding does to nodes that cancel.
    wide = (widened if normalize else for_product)(real_rows(nodes, word_mask))
    pixels = real_rows(attention, word_mask).to(wide.dtype).mT @ wide
    return (normalized(pixels) if normalize else pixels).to(nodes.dtype)


def _fake(attention: Tensor, nodes: Tensor, *_: object) -> Tensor:
    return nodes.new_empty(nodes.shape[0], attention.shape[2], nodes.shape[2])


def _sizes(
    attention: Tensor, nodes: Tensor, word_mask: Tensor | None = None, normalize: bool = False
) -> Sizes:
    batch, words, channels = nodes.shape
    return Sizes(batch, words, attention.shape[2], channels, word_mask, normalize)


def _case(draw: Draw, normalize: bool = False) -> Inputs:
    attention = draw.weights(draw.batch, draw.words, draw.rows).softmax(-1)
    nodes = draw.normal(draw.batch, draw.words, draw.channels)
    return [attention, nodes], {"word_mask": draw.word_mask, "normalize": normalize}


_OPERATOR = Operator(
    "distribute",
    differentiable=["attention", "nodes"],
    others=["Tensor? word_mask"],
    options=["bool normalize"],
    results=["pixels"],
    formula=_formula,
    fake=_fake,
    sizes=_sizes,
    cases={"distribute": _case, "distribute_normalized": functools.partial(_case, normalize=True)},
    kernels={"cpu": Kernel(long_in_bfloat16(8)), "triton": Kernel(in_float32), "cuda": Kernel()},
    dtype_input=1,
)
